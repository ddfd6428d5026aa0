"""Splitting tables, against the standard library's reader, and workbooks through every reader of tables."""

import csv
import io
import re
import subprocess
import sys
import zipfile
from unittest import mock

import openpyxl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hwsim.errors import HwsimError
from hwsim.explore.energy import read_energy
from hwsim.io import tables
from hwsim.io.tables import Sheet, split_columns
from hwsim.models.labels_csv import read_labels
from hwsim.models.text_files import read_rows
from hwsim.verify.measurements import Reading, read_array, read_measurement, read_table
from hwsim.verify.words import Word


@pytest.mark.parametrize("wide", [1, 256])
@settings(max_examples=80)
@given(st.lists(st.lists(st.text('aé,;\t" \n', max_size=4), max_size=4), max_size=6), st.sampled_from(",;\t"))
def test_rows_are_those_that_were_written(wide, rows, delimiter):
    file, expected = io.StringIO(), []
    for row in rows:
        if "".join(row).strip():
            expected.append((file.getvalue().count("\n") + 1, [cell.strip() for cell in row]))
        csv.writer(file, delimiter=delimiter, lineterminator="\n").writerow(row)
    with mock.patch.object(tables, "_WIDE", wide):
        assert list(Sheet("a", file.getvalue()).rows(delimiter, strict=True)) == expected


@pytest.mark.parametrize("wide", [1, 256])
@settings(max_examples=80)
@given(
    rows=st.lists(
        st.tuples(st.lists(st.sampled_from(["", "1", " 23 ", ' "4,5"']), min_size=3, max_size=3), st.integers(0, 2))
    ),
    wanted=st.sampled_from([range(3), range(1), range(2, 3)]),
)
def test_columns_keep_their_order_among_blank_rows_and_trailing_delimiters(wide, rows, wanted):
    data = "".join(",".join(cells) + "," * more + "\n" for cells, more in rows).encode()
    with mock.patch.object(tables, "_WIDE", wide):
        block = split_columns("a", data, 7, ",", 3, wanted)
    found = [
        (line, [block.text[start:end].decode() for start, end in zip(starts, ends, strict=True)])
        for line, starts, ends in zip(block.lines, block.starts, block.ends, strict=True)
    ]
    assert found == [(7 + i, [cells[k].strip(' "') for k in wanted]) for i, (cells, _) in enumerate(rows) if any(cells)]


def test_text_after_a_closing_quotation_mark_is_not_joined_to_a_number(tmp_path):
    (path := tmp_path / "a.csv").write_text('t,out\n0,1\n1,"2"3\n')
    with pytest.raises(HwsimError, match=r"line 3: .* quotation mark"):
        read_table(path).numbers("out")


def test_reading_a_table_does_not_import_pandas(tmp_path):
    (path := tmp_path / "a.csv").write_text("t, out\n0, 1\n")
    code = "import sys; from hwsim.verify.measurements import read_table; early = 'pyarrow' in sys.modules;"
    code += "print(early, read_table(sys.argv[1]).numbers('out'), 'pandas' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", code, path], capture_output=True, text=True)
    assert done.stdout == "False [1.] False\n"


def workbook(path, *sheets):
    book = openpyxl.Workbook()  # Its first sheet stays empty.
    for rows in sheets:
        sheet = book.create_sheet()
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def test_measurements_in_a_workbook(tmp_path):
    rows = [["Run 7; 25 °C"], [], ["chip", "code", "volts\n(V)"], ["A, 1", -5, 1.234], ["B", 12.0, 1e-7]]
    table = read_table(path := workbook(tmp_path / "a.xlsx", [[None, *row] for row in rows]))
    assert table.headings == ("chip", "code", "volts (V)")
    assert (table.texts("chip").tolist(), table.numbers(2).tolist()) == (["A, 1", "B"], [1.234, 1e-7])
    assert table.where(1).endswith("line 5")
    assert read_measurement(path, Word(8), Reading(name="code")).stored.tolist() == [-5, 12]
    assert read_array(workbook(path, [["Notes"], ["Ask the lab"]], [["Run7"], [0, 5], [1, 25]])).tolist() == [
        [0, 5],
        [1, 25],
    ]


def test_labels_texts_and_energy_in_workbooks(tmp_path):
    (image := tmp_path / "é, b.png").touch()
    assert read_labels(workbook(tmp_path / "labels.xlsx", [["path", "label"], [image.name, 3]]), None) == ([image], [3])
    texts = read_rows(workbook(tmp_path / "a.xlsx", [["text", "label"], ['"Good";\tvery\ngood', 1]]))
    assert [(row.texts, row.label) for row in texts] == [(('"Good";\tvery\ngood',), "1")]
    energy = read_energy(workbook(tmp_path / "a.xlsx", [["event", "energy (pJ)"], ["mac", 1.25]]))
    assert energy.costs == pytest.approx({"mac": 1.25e-12}, rel=1e-9, abs=0)


@pytest.mark.parametrize(
    ("sheets", "message"),
    [
        ([[["out"], [1]], [["out"], [2]]], "has the sheets 'Sheet1', 'Sheet2'"),
        ([[["out"], [1], ["#DIV/0!"], [2]]], "line 3: '#DIV/0!' is not a number"),
        ([[["out"], [1], ["=A2+1"], [3]]], "Sheet1!A3 has no saved value"),
        ([[[1, 2, "=A1+B1"], [3, 4, "=A2+B2"]]], "Sheet1!C1 has no saved value"),
        ([[["out"], *[["1 2"]] * 50], [["gain"], [2]]], "has the sheets 'Sheet1', 'Sheet2'"),
        ([], "holds no numbers"),
    ],
)
def test_doubtful_workbooks(tmp_path, sheets, message):
    with pytest.raises(HwsimError, match=message):
        read_array(workbook(tmp_path / "a.xlsx", *sheets))


def test_formulas_give_their_saved_values(tmp_path):
    written = workbook(tmp_path / "a.xlsx", [[1, "=A1+1", '=""'], [3, 4]])
    with zipfile.ZipFile(written) as old, zipfile.ZipFile(saved := tmp_path / "b.xlsx", "w") as new:
        for name in old.namelist():
            xml = re.sub(rb"A1\+1</f><v ?(/>|></v>)", b"A1+1</f><v>2</v>", old.read(name))
            new.writestr(name, xml.replace(b'<c r="C1"', b'<c r="C1" t="str"'))
    assert read_array(saved).tolist() == [[1, 2], [3, 4]]


def test_a_workbook_that_is_too_large_or_damaged(tmp_path, monkeypatch):
    path = workbook(tmp_path / "a.xlsx", [["out"], [1]])
    monkeypatch.setattr(tables, "MAX_WORKBOOK_BYTES", 1000)
    with pytest.raises(HwsimError, match="unzips to more than"):
        read_array(path)
    path.write_text("out\n1\n")
    with pytest.raises(HwsimError, match=r"no \.xlsx workbook"):
        read_array(path)
