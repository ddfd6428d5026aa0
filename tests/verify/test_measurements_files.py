"""Arrays, raw words, memory initialization files and waveforms."""

import sys
from fractions import Fraction

import numpy as np
import pytest
from scipy.io import savemat

from hwsim.errors import DataError, FileError, HwsimError
from hwsim.formats import get_format
from hwsim.verify.measurements import Reading, read_measurement
from hwsim.verify.words import Packing, Word
from tests.verify.test_measurements_dumps import FIXED, FP16, FP32, INT8, INT16, INT18, listed

# As Icarus Verilog wrote it, but for its line ends. `q` and `valid` change on the clock's rising edge.
WAVES = """$date Fri Dec 25 17:01:12 2026 $end $version Icarus Verilog $end $timescale 1s $end
$scope module tb $end $var reg 8 ! q [7:0] $end $upscope $end
$scope module tb $end $var reg 1 " clk $end $upscope $end
$scope module tb $end $var reg 1 # valid $end $upscope $end
$scope module tb $end $scope module u $end $var wire 1 " clk $end $var reg 4 $ q [3:0] $end $upscope $end $upscope $end
$enddefinitions $end
#0 $dumpvars b0z10 $ 0# 0" bx ! $end
#5 1# b11111110 ! 1" #10 0" #15 b11111111 ! 1" #20 0" #25 0# b0 ! 1" #30 0" #35 1# 1" #40 0" #45 1" #48
"""
MIF = "WIDTH=8; DEPTH=6; % two\nlines % ADDRESS_RADIX=HEX; DATA_RADIX={}; -- c\nCONTENT\nBEGIN\n{}\n"
COE = "; c = 1;\nMEMORY_INITIALIZATION_RADIX = {}; c\nmemory_initialization_vector=\n{}\n"
MEM = "// memory data file\n// instance=/tb/m\n// format={} addressradix={} dataradix={} version=1.0\n{}\n"
PAUSED = """$var reg 8 ! q $end $var reg 1 " clk $end $enddefinitions $end #0 $dumpvars b1 ! 1" $end #5 0" #10 1" b10 !
#15 0" #16 $dumpoff bx ! x" $end #50 $dumpon b11 ! 1" $end #55 0" #60 1"
"""


def read(path, content, word, packing=None, count=None, **flags):
    if isinstance(content, np.ndarray):
        np.save(path, content)
    else:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_measurement(path, word, Reading(**flags), packing=packing, count=count)


@pytest.mark.parametrize(
    ("name", "content", "word", "options", "expected"),
    [
        ("a.npy", np.array([[1, -2], [3, 4]], ">i4", order="F"), INT8, {}, [1, -2, 3, 4]),
        ("a.npy", np.array([1, 200], np.uint8), INT8, {}, [1, -56]),
        ("a.npy", np.array([1, 200], np.uint8), INT16, {}, [1, 200]),
        ("a.npy", np.array([1, 0xFFFFFFFB], np.uint32), INT18, {}, [1, -5]),
        ("a.npy", np.array([1.0, np.nan]), INT8, {}, [1, None]),
        ("a.npy", np.array([1.0, -0.5]), FIXED, {}, [16, -8]),
        ("a.npy", np.array([1, -2], np.int8), FIXED, {}, [1, -2]),
        ("a.npy", np.array([0x3C00], np.uint16), FP16, {}, [0x3C00]),
        ("a.npy", np.array([0x7FC00123], np.uint32).view(np.float32), FP32, {}, [0x7FC00123]),
        ("a.npy", np.array([2.0**24 + 1]), None, {}, [2**24 + 1]),
        ("a.raw", b"\xfe\xff\x01\x00", INT16, {}, [-2, 1]),
        ("a.bin", b"\xff\xfe\x00\x01", INT16, {"byte_order": "big"}, [-2, 1]),
        ("a.bin", b"\xfb\xff\xff\xff", INT18, {"bits": 32}, [-5]),
        ("a.bin", b"10", INT8, {"packing": Packing(8), "count": 2}, [49, 48]),
        ("a.bin", b"1\n0\n", INT16, {"packing": Packing(16), "count": 2}, [1, 0]),
        ("a.coe", COE.format(16, "0b, ff\n80;"), INT8, {}, [11, -1, -128]),
        ("a.coe", COE.format(10, "-3,\n200;"), INT8, {}, [-3, -56]),
        ("a.coe", COE.format(10, "65281;"), INT8, {"packing": Packing(8, 2), "count": 2}, [1, -1]),
        ("a.mif", MIF.format("HEX", "[0..4] : 1 2; 1 : FF 0b;\nEND;"), INT8, {}, [1, -1, 11, 2, 1, None]),
        ("a.mif", MIF.format("DEC", "[0..5]: 0; 5: -3; END;"), INT8, {}, [0, 0, 0, 0, 0, -3]),
        ("a.mif", MIF.format("OCT", "[0..5]: 377; END;"), INT8, {}, [-1] * 6),
        ("a.mif", "11111111\n00000010\n", INT8, {}, [-1, 2]),
        (
            "a.h",
            "#define N 2\nconst uint8_t w[N][2] = { // c\n{0xFFu, 0x1ULL}, {-3, 010},\n};",
            INT8,
            {},
            [-1, 1, -3, 8],
        ),
        ("a.h", "int a[] = {1};\nint b[] = {10, -2};", INT8, {"name": "b"}, [10, -2]),
        ("a.h", "int x[2][3] = {{1,2},{3,4,5}};", INT8, {}, [1, 2, 0, 3, 4, 5]),
        ("a.h", "int x[ROWS][COLS] = {{1,2},{3,4}};", INT8, {}, [1, 2, 3, 4]),
        ("a.h", "int32_t x[] = {0xBF800000, 0x80000000};", FP32, {}, [0xBF800000, 0x80000000]),
        ("a.h", "float x[3] = {0.5f, -2e0F};", FP16, {}, [0x3800, 0xC000, 0]),
        ("a.mem", MEM.format("mti", "h", "h", " 0: 0b10 0x12\n 2: ffff 0010"), INT16, {}, [0xB10, None, -1, 16]),
        ("a.mem", MEM.format("mti", "d", "d", " 9: -5 10\n11: x 11"), INT8, {"skip": 9}, [-5, 10, None, 11]),
        ("a.mem", MEM.format("mti", "d", "u", "3: 251 10\n1: 1 0"), INT8, {}, [0, 1, 10, -5]),
        ("a.mem", MEM.format("mti", "h", "o", "2: 377 010 001"), INT8, {}, [1, 8, -1]),
        ("a.mti", MEM.format("mti", "h", "s", "0: UUUU 0HL1 1-10 1111"), Word(4), {}, [None, 5, None, -1]),
        ("a.mem", MEM.format("mti", "h", "h", "0: 01 02\n*\n6: 03"), INT8, {}, [1, 2, 1, 2, 1, 2, 3]),
        ("a.mem", MEM.format("hex", "h", "h", "@3 10 11\n@1 12 13"), INT8, {}, [19, 18, 17, 16]),
        ("a.hex", MEM.format("bin", "h", "b", "0010\n0011"), INT16, {}, [2, 3]),
        ("a.vcd", PAUSED, INT8, {"name": "q", "clock": "clk"}, [1, 3]),
        ("a.vcd", WAVES, INT8, {"name": "tb.q"}, [None, -2, -1, 0]),
        ("a.vcd", WAVES, INT8, {"name": "q[7:0]", "clock": "clk"}, [None, -2, -1, 0, 0]),
        ("a.vcd", WAVES, INT8, {"name": "tb.q", "clock": "clk", "valid": "valid"}, [-2, -1, 0]),
        ("a.vcd", WAVES, INT8, {"name": "tb.q [7:0]", "valid": "valid"}, [-2, -1, 0]),
        ("a.vcd", WAVES, Word(2), {"name": "u.q", "lanes": 2}, [-2, None]),
        ("a.vcd", "$var real 1 ! v $end $enddefinitions $end #0 r0.5 ! #1 r-1 !\n", FIXED, {"name": "v"}, [8, -16]),
    ],
    ids=lambda item: item if isinstance(item, str) and len(item) < 6 else "",
)
def test_files(tmp_path, name, content, word, options, expected):
    assert listed(read(tmp_path / name, content, word, **options)) == expected


@pytest.mark.parametrize(
    ("name", "content", "word", "options", "message"),
    [
        ("a.npy", np.array([[1, 2], [3, 4.5]]), INT8, {}, r"a.npy\[1, 1\]: 4.5 is no value"),
        ("a.npy", np.array([0.1]), None, {}, "no value of fp32"),
        ("a.npy", np.array([200]), INT8, {}, "--unsigned"),
        ("a.npy", np.array([Fraction(1)]), INT8, {}, "pickled objects"),
        ("a.npy", np.array([1j]), INT8, {}, "real numbers"),
        ("a.npy", np.zeros((0, 2)), INT8, {}, "no numbers"),
        (
            "a.npy",
            b"\x93NUMPY\x01\x00\x3a\x00{'descr':'<i8','fortran_order':False,'shape':(999999999,)}",
            INT8,
            {},
            r"claims the shape \(999999999,\), but 0 bytes",
        ),
        (
            "a.npy",
            b"\x93NUMPY\x01\x00\x32\x00{'descr':'<i8','fortran_order':False,'shape':(9,)}",
            INT8,
            {},
            "cut short",
        ),
        ("a.npz", "1 2", INT8, {}, "damaged"),
        ("a.mat", b"MATLAB 7.3".ljust(124) + b"\x00\x02IM", INT8, {}, "v7.3 .* '-v7'"),
        ("a.raw", b"\x01\x02\x03", INT16, {}, "ends inside a word"),
        ("a.raw", b"\x01\x02\x03", INT18, {}, "--bits"),
        ("a.raw", b"\x01\x02\x03\x04", INT16, {"count": 1}, "byte 2: the file goes on"),
        ("a.coe", COE.format(16, "01,\n02"), INT8, {}, "line 5: .* cut short"),
        ("a.coe", COE.format(16, "01,\n,02;"), INT8, {}, "line 5: a word is missing"),
        ("a.coe", COE.format(2, "01,\n02;"), INT8, {}, "line 5: '02' is not a binary"),
        ("a.mif", MIF.format("HEX", "0: 1;\n6: 1;\nEND;"), INT8, {}, "line 6: .* DEPTH"),
        ("a.mif", MIF.format("HEX", "0: 1;\n1: 100;\nEND;"), INT8, {}, "line 6: '100' does not fit"),
        ("a.mif", MIF.format("HEX", "0: 1\n1: 2;\nEND;"), INT8, {}, "line 5: expected"),
        ("a.mif", MIF.format("HEX", "0: 1;"), INT8, {}, "line 5: .* without END"),
        ("a.h", "/* a\nb */ int a[] = {\n0x1, N};", INT8, {}, "line 3: 'N' is not a number"),
        ("a.h", "int a[] = {1}; int b[] = {2};", INT8, {}, "--name, and choose from a, b"),
        ("a.h", "int a[2] = {1, 2,\n3};", INT8, {}, "line 2: there are more numbers"),
        ("a.h", "int a[][2] = {{1, 2, 3}};", INT8, {}, "more numbers"),
        ("a.h", "int a[2][N] = {{1}, {2, 3}};", INT8, {}, "rows differ"),
        ("a.h", "int a[] = {1 2};", INT8, {}, "'1 2' is not a number"),
        ("a.h", "int a[] = {1, , 2};", INT8, {}, "a word is missing"),
        ("a.h", "int a[] = {1, [0] = 2};", INT8, {}, "second time"),
        ("a.h", "int a[100000000] = {1};", INT8, {}, "limit"),
        ("a.mem", MEM.format("mti", "d", "h", "0: 01\nf: 02"), INT8, {}, "line 5: expected one address"),
        ("a.mem", MEM.format("mti", "h", "h", "0: 01\n*"), INT8, {}, "line 5: .* -compress"),
        ("a.mem", MEM.format("mti", "h", "a", "0: A"), INT8, {}, "-dataradix hex"),
        ("a.vcd", WAVES, INT8, {}, "--name, and choose from tb.q"),
        ("a.vcd", WAVES, INT8, {"name": "q"}, r"several .* tb.q\[7:0\], tb.u.q\[3:0\]"),
        ("a.vcd", WAVES, INT8, {"name": "vlaid"}, "did you mean 'valid'"),
        ("a.vcd", WAVES, INT8, {"name": "tb.q", "clock": "u.q"}, "--clock takes a signal of 1 bit"),
        ("a.vcd", WAVES, INT8, {"name": "tb.q", "count": 2}, "a.vcd, time 15: the file goes on"),
        ("a.vcd", WAVES + "?? \n", INT8, {"name": "tb.q"}, "line 9: this is not VCD"),
    ],
    ids=lambda item: item if isinstance(item, str) and len(item) < 6 else "",
)
def test_refusals(tmp_path, name, content, word, options, message):
    with pytest.raises((DataError, FileError), match=message):
        read(tmp_path / name, content, word, **options)


def test_named_arrays(tmp_path):
    arrays = {"x": np.zeros(3), "Acc": np.array([[1, -2]], np.int32)}
    np.savez_compressed(tmp_path / "a.npz", **arrays)
    savemat(tmp_path / "a.mat", arrays)
    for name in ("a.npz", "a.mat"):
        found = read_measurement(tmp_path / name, None, Reading(name="acc"))
        assert (found.word, found.shape, listed(found)) == (Word(32), (1, 2), [1, -2])
        assert found.where(1).endswith(f"{name}['Acc'][0, 1]")
        with pytest.raises(DataError, match="--name, and choose from x, Acc"):
            read_measurement(tmp_path / name, None)


def test_torch_files_hold_only_tensors(tmp_path):
    import torch

    torch.save({"step": 1, "layer": {"out": torch.tensor([1.0, -2.0], dtype=torch.bfloat16)}}, tmp_path / "a.pt")
    found = read_measurement(tmp_path / "a.pt", None, Reading(name="layer.out"))
    assert (found.word, listed(found)) == (Word.of(get_format("bf16")), [0x3F80, 0xC000])
    torch.save({"out": torch.zeros(1), "other": Fraction(1)}, tmp_path / "b.pt")
    with pytest.raises(DataError, match="never loaded"):
        read_measurement(tmp_path / "b.pt", None)


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "vcd.reader", None)
    with pytest.raises(HwsimError, match=r'pip install "\.\[rtl\]"'):
        read(tmp_path / "a.vcd", WAVES, INT8, name="tb.q")
