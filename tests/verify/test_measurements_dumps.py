"""Hex, binary and decimal dumps, and what their words mean."""

import gzip
import re
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hwsim.errors import DataError, FileError
from hwsim.formats import get_format
from hwsim.formats.packing import BitOrder
from hwsim.io import text
from hwsim.verify.measurements import Reading, lexer, read_measurement, tokens
from hwsim.verify.words import Packing, Word

INT8, INT16, INT18, FIXED = Word(8), Word(16), Word(18), Word(8, True, 4)
FP16, FP32, E2M1 = (Word.of(get_format(name)) for name in ("fp16", "fp32", "e2m1"))
SIGNALTAP = """Groups:
pe:u|y[7..0] = pe:u|y[7], pe:u|y[6], pe:u|y[5], pe:u|y[4], pe:u|y[3], pe:u|y[2], pe:u|y[1], pe:u|y[0],

Data:
time unit: ns, pe:u|valid, pe:u|y[7..0],
0, X, XXh,
1, 1, 0Ah,
2, 1, FFh,
3, 1, 10h,
"""


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dumps")

    def read(name, content, word, /, packing=None, count=None, rounds=False, **flags):
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_measurement(folder / name, word, Reading(**flags), packing=packing, count=count, rounds=rounds)

    return read


def listed(measurement):
    numbers = measurement.stored.tolist()
    if measurement.unknown is None:
        return numbers
    assert not measurement.stored[measurement.unknown].any()
    return [None if unknown else number for number, unknown in zip(numbers, measurement.unknown, strict=True)]


@pytest.mark.parametrize(
    ("name", "content", "word", "options", "expected"),
    [
        # The first four are as Icarus Verilog wrote them.
        ("a.txt", "// 0x00000000\n3fffb\n00b10\n000X1\nxxxxx\n", INT18, {}, [-5, 0xB10, None, None]),
        ("a.txt", "// 0x00000000\n111111111111111011\n0000000000000x0001\n", INT18, {}, [-5, None]),
        ("a.hex", "// 0x00000000\n0x12\n0b10\n", INT16, {}, [None, 0xB10]),
        ("a.txt", "     -5\n     X\n     x\n", INT18, {}, [-5, None, None]),
        (
            "a.txt",
            "0xFF 0X7f 0b1000_0000 8'hFe 8'sd5 -8'd5 'o17 4'sb1111",
            INT8,
            {},
            [-1, 127, -128, -2, 5, -5, 15, -1],
        ),
        ("a.txt", "-8'd5 8'sd200 8'd200", INT16, {}, [-5, -56, 200]),
        ("a.txt", "0x01, 0x02,\n0x03\n", INT8, {}, [1, 2, 3]),
        ("a.txt", "05 10 25", INT8, {}, [5, 16, 37]),
        ("a.txt", "5 100 25", INT8, {}, [5, 100, 25]),
        ("a.txt", "000 001", INT8, {}, [0, 1]),
        ("a.txt", "010 11", INT8, {"radix": "BIN"}, [2, 3]),
        ("a.memb", "0x01 0x10", Word(4), {}, [None, None]),
        ("a.hex", "0b10 0b1 12", INT16, {}, [2832, 177, 18]),
        ("a.hex", "0b1 0b0", INT16, {}, [177, 176]),
        ("a.hex", "0x1 12 345", INT16, {}, [None, 18, 0x345]),
        ("a.hex", "0x1 0 0x345", INT16, {}, [1, 0, 0x345]),
        ("a.txt", "0b1 ff", INT16, {}, [177, 255]),
        ("a.txt", "0x12 0x34", INT16, {"bits": 8}, [0x12, 0x34]),
        # SignalTap's suffix.
        ("a.txt", "0Ah FFh 10h XXh 1Xh", INT8, {}, [10, -1, 16, None, None]),
        ("a.txt", "0B1h 1E5H 0X1h", Word(12), {}, [0xB1, 0x1E5, None]),
        ("a.txt", "3FFFBh 00005h", INT18, {}, [-5, 5]),
        ("a.txt", "01FFh", INT8, {"lanes": 2}, [-1, 1]),
        ("a.csv", SIGNALTAP, INT8, {"name": "pe:u|y[7..0]"}, [None, 10, -1, 16]),
        ("a.csv", "y\n10h\n20h\n", INT8, {}, [16, 32]),
        ("a.hex", "1e5 0ff", Word(12), {}, [0x1E5, 255]),
        ("a.bin", "/* µ */ 00000011\n", INT8, {}, [3]),
        ("a.hex", "@2 01 /* 02\n 03 */ 04 # 05\n@0 06 @3 07", INT8, {}, [6, None, 1, 7]),
        ("a.hex", "01\r// c\r02\r\x1a", INT8, {}, [1, 2]),
        ("a.hex", "0a\r\n0b\r\n".encode("utf-16"), INT8, {}, [10, 11]),
        ("a.hex.gz", gzip.compress(b"0a\n", mtime=0), INT8, {}, [10]),
        ("a.hex", "xx xx 01 02", INT8, {"skip": 2, "count": 2}, [1, 2]),
        # Wider and narrower registers.
        ("a.hex", "0003fffb 00000005", INT18, {}, [-5, 5]),
        ("a.hex", "fffffffb 00000005", INT18, {}, [-5, 5]),
        ("a.hex", "fffffffb 5", INT18, {}, [-5, 5]),
        ("a.hex", "3ffffb 000005", INT18, {}, [-5, 5]),
        ("a.hex", "fffffb 040000 f00000", INT18, {}, [-5, 1 << 18, -(1 << 20)]),
        ("a.hex", "0080", INT8, {"bits": 16}, [128]),
        ("a.hex", "ff 01", INT16, {"bits": 8}, [-1, 1]),
        ("a.hex", "ff 01", INT16, {"bits": 16}, [255, 1]),
        ("a.hex", "ff 01", INT16, {"bits": 8, "signed": False}, [255, 1]),
        ("a.hex", "ffff", Word(8, False), {}, [65535]),
        ("a.hex", "f" * 49 + "e 8" + "0" * 49, Word(200), {}, [-2, -(1 << 199)]),
        ("a.hex", "8000000000000000 ffffffffffffffff", Word(64), {}, [-(1 << 63), -1]),
        ("a.hex", "ff 01", None, {"signed": False}, [255, 1]),
        ("a.hex", "ff 01", None, {"signed": True}, [-1, 1]),
        # Decimals.
        ("a.dec", "200 1", INT8, {"signed": False}, [-56, 1]),
        ("a.dec", "200 1", INT8, {"signed": True}, [200, 1]),
        ("a.dec", "200 300", INT8, {}, [200, 300]),
        ("a.dec", f"{-(10**30)} 1_000", Word(128), {}, [-(10**30), 1000]),
        ("a.dec", "1152921504606846977.5", Word(80, True, 1), {}, [(1 << 61) + 3]),
        ("a.dec", "1.0 nan 2e1 −3", INT8, {}, [1, None, 20, -3]),
        ("a.dec", "0.5 -0.06", FIXED, {}, [8, -1]),
        ("a.dec", "1 2", FIXED, {"decimals": "values"}, [16, 32]),
        ("a.dec", "1 -2", FIXED, {"decimals": "codes"}, [1, -2]),
        ("a.dec", "0.5 1.5 2.5", INT8, {"rounds": True}, [0, 2, 2]),
        # Floats.
        ("a.txt", "3c00 fc00", FP16, {}, [0x3C00, 0xFC00]),
        ("a.txt", "00003c00", FP16, {}, [0x3C00]),
        ("a.txt", "ffffbc00 00003c00", FP16, {}, [0xBC00, 0x3C00]),
        ("a.txt", "3f800000 ff800000", FP16, {}, [0x3C00, 0xFC00]),
        ("a.txt", "3ff0000000000000", FP32, {}, [0x3F800000]),
        ("a.txt", "3f801000 3f803000 7f000000", FP16, {"rounds": True}, [0x3C00, 0x3C02, 0x7C00]),
        ("a.txt", "0.1 -inf 6e-8", FP16, {}, [0x2E66, 0xFC00, 1]),
        ("a.txt", "0.1", FP32, {}, [0x3DCCCCCD]),
        ("a.txt", "1 -0", FP16, {}, [0x3C00, 0x8000]),
        ("a.txt", "0.5 nan", E2M1, {}, [1, None]),
        ("a.txt", "15360 -17408", FP16, {"decimals": "codes"}, [0x3C00, 0xBC00]),
        # Lanes.
        ("a.hex", "01ff80x2", INT8, {"packing": Packing(8, 4)}, [None, -128, -1, 1]),
        ("a.hex", "01ff", INT8, {"packing": Packing(8, 2), "lane_order": "msb"}, [1, -1]),
        ("a.hex", "0x1 fx1", Word(6), {"lanes": 2}, [None, None, None, None]),
        ("a.hex", "fcx", Word(6), {"lanes": 2}, [None, -1]),
        ("a.hex", "00ff0001", INT8, {"lanes": 2}, [1, -1]),
        ("a.hex", "ffff0001", INT8, {"packing": Packing(16, 2)}, [1, -1]),
        ("a.hex", "f1", INT8, {"lanes": 2, "bits": 4}, [1, -1]),
        ("a.hex", "1 ff00", INT8, {"packing": Packing(8, 2), "count": 4}, [1, 0, 0, -1]),
        ("a.hex", "0201 0003", INT8, {"packing": Packing(8, 2), "count": 3}, [1, 2, 3]),
        ("a.hex", "01 ff", INT8, {"packing": Packing(8, 2), "count": 2}, [1, -1]),
        ("a.hex", "xx xx", INT8, {"packing": Packing(8, 2), "count": 2}, [None, None]),
        ("a.txt", "1 -1", INT8, {"packing": Packing(8, 2)}, [1, -1]),
        ("a.dec", "65281", INT8, {"lanes": 2}, [1, -1]),
    ],
)
def test_dumps(read, name, content, word, options, expected):
    assert listed(read(name, content, word, **options)) == expected


@pytest.mark.parametrize(
    ("name", "content", "word", "options", "message"),
    [
        ("a.txt", "1\n10\n25\n", INT8, {}, "line 2: '10' could be hex or decimal; give --radix"),
        ("a.txt", "0b10\n", INT16, {}, "line 1: .* --radix"),
        ("a.hex", "0x12\n0x34\n", INT16, {}, "line 1: .* second digit is unknown; .* --bits 8"),
        ("a.csv", "t,y\n12h,1\n24h,2\n", None, {"name": "t"}, "line 2: '12h' could be hex or hours"),
        ("a.txt", "00001010b\n", INT8, {}, "line 1: .* the b means binary"),
        ("a.csv", SIGNALTAP, INT8, {"name": "3", "valid": "valid"}, "--valid sample only a VCD"),
        ("a.txt", "0Ah\n-1h\n", INT8, {}, "line 2: '-1h' is not a number"),
        ("a.hex", "01\nff\n", INT16, {}, "line 2: .* --bits 8"),
        ("a.hex", "01\nff\n", None, {}, "line 2: .* --signed or --unsigned"),
        ("a.dec", "1\n200\n", INT8, {}, "line 2: .* --unsigned .* --signed"),
        ("a.dec", "1\n2\n", FIXED, {}, "line 2: .* --decimals"),
        ("a.dec", "nan\n2\n", FIXED, {}, "line 2: .* --decimals"),
        ("a.dec", "15360\n", FP16, {}, "line 1: .* --decimals"),
        ("a.dec", "1\n-1\n", INT8, {"signed": False}, "line 2: -1 is negative"),
        ("a.dec", "1\n2.5\n", INT8, {}, "line 2: 2.5 is no value of int8"),
        ("a.dec", "1\ninf\n", INT8, {}, "line 2: int8 has no infinity"),
        ("a.dec", "0.10000\n", FP16, {}, "line 1: 0.1 is no value of fp16"),
        ("a.dec", "1e5\n", FP16, {}, "line 1: .* no value of fp16"),
        ("a.hex", "3f800000\n3f800001\n", FP16, {}, "line 2: .* no value of fp16"),
        ("a.hex", "13c00\n", FP16, {}, "line 1: 0x13c00 is too wide"),
        ("a.hex", "01\n\n0g\n", INT8, {}, "line 3: '0g' is not a number"),
        ("a.hex", "01\n1.5\n", INT8, {}, "line 2: '1.5' is not a hex number"),
        ("a.memb", "01\n02\n", INT8, {}, "line 2: '02' is not a binary number"),
        ("a.dec", "1\n1x\n", INT8, {}, "line 2: '1x' is not a decimal number"),
        ("a.txt", "8'h1\n4'hff\n", INT8, {}, "line 2: .* does not fit in 4 bits"),
        ("a.txt", "8'd256\n", INT8, {}, "line 1: .* does not fit in 8 bits"),
        ("a.txt", "-0xff\n", INT8, {}, "line 1: .* does not fit in 8 bits"),
        ("a.txt", "9999999999'h0\n", INT8, {}, "line 1: .* limit"),
        ("a.hex", "1ff\n0ff\n", INT16, {"bits": 8}, "line 1: 0x1ff does not fit"),
        ("a.hex", "01\n/* open\n02\n", INT8, {}, "line 2: this /. comment never ends"),
        ("a.hex", "01\n@1g 02\n", INT8, {}, "line 2: an address is"),
        ("a.hex", "01\n@ffffffffffffffffff 02\n", INT8, {}, "line 2: the address is past the limit"),
        ("a.hex", "01\n@7000000 02\n", INT8, {}, "line 2: .* unwritten"),
        ("a.hex", "// nothing\n", INT8, {}, "holds no numbers"),
        ("a.hex", ":020000040000FA\n", INT8, {}, "Intel HEX"),
        ("a.hex", "01\n02\n", INT8, {"count": 3}, "line 2: the file ends with 2 numbers, not 3"),
        ("a.hex", "01\n02\n03\n", INT8, {"count": 1}, "line 2: the file goes on to 3 .* --skip"),
        ("a.hex", "01\n02\n", INT8, {"skip": 2}, "line 2: .* --skip 2"),
        ("a.hex", "000102\n010203\n", INT8, {"packing": Packing(8, 2)}, "line 2: the word is wider"),
        ("a.hex", "0102\n", INT8, {"lanes": 4, "bits": 8}, "line 1: .* cannot hold 4 lanes"),
        ("a.hex", "01", INT8, {"radix": "octal"}, "--radix cannot be"),
        ("a.hex", "01", INT8, {"lanes": 0}, "--lanes must be"),
    ],
)
def test_refusals(read, name, content, word, options, message):
    with pytest.raises(DataError, match=message) as caught:
        read(name, content, word, **options)
    assert "\n" not in str(caught.value)


def test_files_that_are_no_text(read, tmp_path):
    with pytest.raises(FileError, match="not a text file"):
        read("a.hex", b"\x01\x00\x02", INT8)
    with pytest.raises(FileError, match="cannot read"):
        read("a.hex.gz", gzip.compress(b"01\n" * 99)[:-9], INT8)
    for path in (tmp_path, tmp_path / "missing.hex"):
        with pytest.raises(FileError, match="cannot read"):
            read_measurement(path, INT8)


def test_shapes_places_and_notes(read):
    packed = read("a.hex", "// c\n0000 0000\n0201 0403\n\n0605 0807\n", INT8, lanes=2, skip=2)
    assert (packed.shape, packed.stored.dtype) == ((2, 4), np.int8)
    assert packed.where(5).endswith("a.hex, line 5, lane 1")
    assert read("b.hex", "01 02\n03\n", INT8).shape == read("b.hex", "01\n02 03\n", INT8).shape == (3,)
    gaps = read("c.hex", "@2 01\n@2 02\n", INT8)
    assert gaps.where(0).endswith("address 0 (never written)")
    assert gaps.where(2).endswith("line 2")
    assert read("d.hex", "3f800000", FP16).notes == ("read as float32 bit patterns",)
    assert read("e.hex", "012", None).word == Word(12)


def plain_reading(content, radix, bits):
    """$readmemh, as simply as it can be said. Gives the words, and the line of each."""
    content = re.sub(r"(?s)/\*.*?\*/|(//|#)[^\n]*", lambda found: " " + "\n" * found[0].count("\n"), content)
    memory, address = {}, 0
    for number, line in enumerate(content.split("\n"), 1):
        for word in line.replace("_", "").lower().split():
            if word.startswith("@"):
                address = int(word[1:], 16)
                continue
            value = None if {"x", "z"} & set(word) else int(word, radix)
            if value is not None and radix != 10 and value >> (bits - 1):
                value -= 1 << bits
            memory[address], address = (value, number), address + 1
    return [memory.get(address, (None, None)) for address in range(max(memory) + 1)]


@st.composite
def dumps(draw):
    radix, bits = draw(st.sampled_from([2, 10, 16])), draw(st.sampled_from([1, 7, 8, 18, 32, 63, 64, 65, 130]))
    gaps = st.sampled_from(
        [" ", "\t", "\n", "\r\n", "\n\n", "// 1 /*\n", " # @2\r\n", "/* 3 //\n*/", " @3 ", "\n@0B\n"]
    )
    content = ""
    for number in draw(st.lists(st.integers(-(1 << (bits - 1)), (1 << (bits - 1)) - 1), min_size=1, max_size=12)):
        width = bits if radix == 2 else -(-bits // 4)
        word = str(number) if radix == 10 else f"{number % (1 << bits):0{width}{'b' if radix == 2 else 'x'}}"
        change = draw(st.integers(0, 7))
        if change == 0:
            word = "x" if radix == 10 else word[:-1] + "z"
        elif change == 1 and len(word) > 2:
            word = f"{word[:-1]}_{word[-1]}"
        content += draw(gaps) + (word.upper() if change == 2 else word)
    return content + draw(st.sampled_from(["", "\n"])), radix, bits


@pytest.mark.parametrize("compiles", [False, True])
@settings(max_examples=100)
@given(dump=dumps(), chunk=st.integers(2, 60), room=st.integers(1, 9))
def test_against_a_plain_reading(read, compiles, dump, chunk, room):
    content, radix, bits = dump
    expected = plain_reading(content, radix, bits)
    with (
        mock.patch.object(lexer, "is_worth_compiling", return_value=compiles),
        mock.patch.object(text, "CHUNK_BYTES", chunk),
        mock.patch.object(tokens, "BATCH_WORDS", room),
    ):
        found = read("a.txt", content, Word(bits), radix={2: "bin", 10: "dec", 16: "hex"}[radix])
        assert listed(found) == [value for value, _ in expected]
        assert found.where(len(expected) - 1).endswith(f"line {expected[-1][1]}")


@pytest.mark.parametrize(("bits", "lane_bits", "lanes"), [(32, 32, 16), (5, 5, 3), (18, 20, 7), (70, 72, 2), (1, 1, 9)])
@pytest.mark.parametrize("order", BitOrder)
def test_packed_words(read, bits, lane_bits, lanes, order):
    numbers = [(n * 0x9E3779B97F4A7C15F39C + 1) % (1 << bits) - (1 << (bits - 1)) for n in range(3 * lanes)]
    rows = [
        [f"{n % (1 << lane_bits):0{lane_bits}b}" for n in numbers[k : k + lanes]] for k in range(0, 3 * lanes, lanes)
    ]
    words = [int("".join(row[::-1] if order is BitOrder.LSB else row), 2) for row in rows]
    packing = Packing(lane_bits, lanes, order)
    files = {
        "a.hex": "".join(f"{word:0{-(-packing.word_bits // 4)}x}\n" for word in words),
        "a.txt": "".join(f"{word:0{packing.word_bits}b}\n" for word in words),
        "a.bin": b"".join(word.to_bytes(packing.word_bytes, "little") for word in words),
    }
    for name, content in files.items():
        assert listed(read(name, content, Word(bits), packing=packing, count=len(numbers))) == numbers


def test_a_small_file_needs_no_compiler_and_no_heavy_import(tmp_path):
    (tmp_path / "a.hex").write_text("01\n")
    code = (
        "import sys; from hwsim.verify.measurements import lexer, read_measurement;"
        "read_measurement(sys.argv[1], None);"
        "print(lexer.describe.signatures, {'torch', 'scipy.io', 'vcd'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code, tmp_path / "a.hex"], text=True) == "[] set()\n"


def test_recorded_tensor_core_files(real_data):
    folder = real_data("tensor-cores") / "V100/fp16"
    a = read_measurement(folder / "a_V100_fp16.txt", FP16)
    words = [int(word, 16) for word in (folder / "a_V100_fp16.txt").read_text().split()]
    assert a.shape == (5000, 4)
    assert (FP16.values(a.stored) == np.array(words, np.uint32).view(np.float32)).all()
    c = read_measurement(folder / "c_V100_fp32.txt", FP16, rounds=True)
    words = [int(word, 2) for word in (folder / "c_V100_fp32.txt").read_text().split()]
    assert (c.stored == np.array(words, np.uint32).view(np.float32).astype(np.float16).view(np.uint16)).all()
