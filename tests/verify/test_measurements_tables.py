"""Tables as instruments and spreadsheets save them."""

from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.io import savemat

from hwsim.errors import DataError
from hwsim.io import text
from hwsim.verify.measurements import Reading, lexer, read_array, read_measurement, read_table
from hwsim.verify.words import Word
from tests.verify.test_measurements_dumps import listed


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tables")

    def saved(content, name="a.csv"):
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return folder / name

    return saved


@pytest.mark.parametrize(
    "content",
    [
        "chip,code,volts\nA 1,-5,0.5\nB,12,1.25\n",
        "\ufeffChip, CODE ,Volts\r\nA 1, -5, 0.5\r\n\r\n,,\r\nB, 12, 1.25",
        "chip\tcode\tvolts\r\nA 1\t-5\t0,5\r\nB\t12\t1,25\r\n".encode("utf-16"),
        "Bench 3, 25 °C\n\nchip;code;volts;\nA 1;-5;0,5;\nB;12;1,25;\n".encode("cp1252"),
        'sep=|\n"chip"|"code"|"volts"\n"A 1"|"-5"|"0.5"\n"B"|"12"|"1.25"\n',
        'chip,code,volts\n"A 1",-5,"0,5"\nB,12,"1,25"\n',
        "Model,DMM 7\nPoints,2\nchip,code,volts\n,LSB,V\nA 1,-5,5e-1\n# paused\nB,+12,1.25E+00\n",
        'chip  code volts\n"A 1" -5 .5 \n  B\t12 1.25\n',
        "# chip,code,volts\rA 1,-5,0.5\rB,12,1.25\r",
    ],
)
def test_one_table_saved_in_many_ways(saved, content):
    table = read_table(saved(content))
    assert (table.names, len(table)) == (("chip", "code", "volts"), 2)
    assert table.has("Code")
    assert table.texts("chip").tolist() == ["A 1", "B"]
    assert table.numbers("VOLTS").tolist() == table.numbers(2).tolist() == [0.5, 1.25]
    for name in ("code", "2"):
        assert listed(read_measurement(table.path, Word(8), Reading(name=name))) == [-5, 12]


@pytest.mark.parametrize(
    ("content", "word", "flags", "expected"),
    [
        ("10\n11\n", Word(8), {}, [10, 11]),
        ("adc\n10\n-3\n", Word(8), {}, [10, -3]),
        ("ff\n1a\n", Word(8), {}, [-1, 26]),
        ("d\n1a\nff\n", Word(8), {}, [26, -1]),
        ("x\n1\n", Word(8), {}, [None, 1]),
        ("x\n1\n", Word(8), {"name": "x"}, [1]),
        ("t,out\n0,0x7f\n1,\n2,0xFF\n", Word(8), {"name": "out"}, [127, None, -1]),
        ('out\n1\n""\nNaN\n', Word(8), {}, [1, None, None]),
        ('out\n""\n1\n', Word(8), {}, [None, 1]),
        ("chip,out\nP,\nQ,1\n", Word(8), {"name": "2"}, [None, 1]),
        ("Run 7\nout\n1\n2\n", Word(8), {}, [1, 2]),
        ("Run 7\n\n1,2\n3,4\n", Word(8), {}, [1, 2, 3, 4]),
        ("out\n0,5\n2\n", Word(8, True, 1), {}, [1, 4]),
        ("k0,k1\n1,2\n3,4\n", Word(8), {}, [1, 2, 3, 4]),
        ("d0,d1\n1,2\n3,4\n", Word(8), {}, [1, 2, 3, 4]),
        ("1,2,\n3,4,\n", Word(8), {}, [1, 2, 3, 4]),
        ("1,\n3,4\n5,\n", Word(8), {}, [1, None, 3, 4, 5, None]),
        ("out,note\n1,a;b\n2,c;d\n", Word(8), {"name": "out"}, [1, 2]),
    ],
)
def test_columns_as_measurements(saved, content, word, flags, expected):
    assert listed(read_measurement(saved(content), word, Reading(**flags))) == expected


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        ("time,out\n1,2\n", None, "has the columns 'time', 'out'; give --name"),
        ("time,out\n1,2\n", "outt", "no column 'outt'; its columns are 'time', 'out'"),
        ("out,out\n1,2\n", "out", "2 columns named"),
        ("time,out\n1,2\n3\n5,6\n", "out", "line 3: the table has 2 columns, but this row has 1"),
        ("time,out\n1,2\n3,4,5\n5,6\n", "out", "line 3: .* this row has 3"),
        ('time,out\n1,2\n"3,4\n5,6\n', "out", "line 3: a cell never ends"),
        ("time,out\n1,2\n3,4\n5,oops\n", "out", "line 4: 'oops' is not a number"),
        ("time,out\n1,oops\n3,4\n", "out", "line 2: 'oops' is not a number"),
        ("out\n1\n#N/A\n3\n", None, "line 3: '#N/A' is not a number"),
        ("out\n1\n2\nend\n", None, "line 4: 'end' is not a number"),
        ("out\n1.2.3\n2\n3\n", None, "line 2: '1.2.3' is not a number"),
        ('time,out\n1,5\n2,"1,000"\n', "out", "line 3: .* thousands"),
        ("time;out\n1;5\n2;1.000\n", "out", "line 3: .* thousands"),
        ("time;out\n1;0.5\n2;0,5\n", "out", "line 3: .* one decimal mark"),
        ("out\nn/a\n2\n3\n", None, "line 2: 'n/a' is not a number"),
        ("out\nabout 5\n2\n3\n", None, "line 2: 'about 5' is not a number"),
        ("time,out\nsoon,oops\n3,4\n", "out", "line 2: 'oops' is not a number"),
        ("1.2.3\n2\n3\n", None, "line 1: '1.2.3' is not a number"),
        ("time,out\r\n1,2\r\n3,4\r\nTotal,6\r\n\r\n", "out", "line 4: this row sums up"),
        ("adc\n100\n200\n", None, "line 1: 'adc' could be a heading or hex"),
        ("time,out\n", "out", "line 1: no row"),
    ],
)
def test_refusals(saved, content, name, message):
    with pytest.raises(DataError, match=message):
        read_measurement(saved(content), Word(16), Reading(name=name))


def test_a_table_needs_every_number(saved):
    table = read_table(saved("ideal,code\n1,2\n\n3,\n4,5\n"))
    assert table.where(2).endswith("a.csv, line 5")
    with pytest.raises(DataError, match="line 4: a cell is empty"):
        table.numbers("code")


@pytest.mark.parametrize("compiles", [False, True])
@settings(max_examples=40)
@given(
    numbers=st.lists(st.floats(allow_nan=False) | st.floats(-1e6, 1e6), min_size=3, max_size=9),
    spelling=st.sampled_from(["{!r}", "{:.3f}", "{:g}", "{:.14E}", "{:+.16e}", '"{:.25f}"']),
)
def test_decimals_read_as_python_reads_them(saved, compiles, numbers, spelling):
    cells = [spelling.format(number) for number in numbers]
    path = saved("".join(f"0.5;{cell}\r\n" for cell in cells))
    with (
        mock.patch.object(lexer, "is_worth_compiling", return_value=compiles),
        mock.patch.object(text, "CHUNK_BYTES", 64),
    ):
        assert read_array(path).tobytes() == np.array([[0.5, float(cell.strip('"'))] for cell in cells]).tobytes()


def test_tables_of_arrays(tmp_path):
    np.savez(tmp_path / "a.npz", Ideal=[1, 2], chip=["a", "bc"], volts=0.9)
    savemat(tmp_path / "a.mat", {"Ideal": [[1], [2]], "chip": np.array(["a", "bc"], object), "volts": 0.9})
    for name in ("a.npz", "a.mat"):
        table = read_table(tmp_path / name)
        assert (table.names, len(table)) == (("ideal", "chip"), 2)
        assert (table.numbers("ideal").tolist(), table.texts("chip").tolist()) == ([1, 2], ["a", "bc"])
    np.savez(tmp_path / "b.npz", a=[1, 2], b=[1, 2, 3])
    with pytest.raises(DataError, match="vectors of one length"):
        read_table(tmp_path / "b.npz")


def test_recorded_analog_data(real_data):
    assert read_array(real_data("imc") / "sram/prob.mat", Reading(name="prob")).shape == (257, 11)
    table = read_table(real_data("imc") / "rram/techC_relaxdata.min.tsv.gz")
    assert (table.names, table.width, len(table)) == ((), 7, 89_115)
    assert np.count_nonzero(table.numbers(3) < 0) == 1
