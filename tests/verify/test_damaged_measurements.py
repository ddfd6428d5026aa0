"""Dumps, logs and exports that are damaged: one line that says so, or what the file really holds.

A file with a checksum must give the undamaged numbers. Another must give those of a plain reader, if that takes it.
"""

import csv
import gzip
import io
import json
import re
import shutil
import struct
import warnings
import zlib
from decimal import Decimal

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from scipy.io import savemat

import hwsim
from hwsim.verify.comparison import compare
from hwsim.verify.exports import Layout, open_export, write_export
from hwsim.verify.fitting import fit
from hwsim.verify.measurements import Reading, read_measurement
from hwsim.verify.tracing import trace_output
from hwsim.verify.vectors import directed_operations
from hwsim.verify.words import Word
from tests.support import SAMPLES
from tests.support.damage import damaged, damaged_document
from tests.verify.test_export import TINY
from tests.verify.test_measurements_dumps import listed, plain_reading

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

EXAMPLES = 30
NUMBERS = [1, -2, 300, -32768, 4660, 0]
ARRAY, HEX = np.array(NUMBERS, "<i2").reshape(2, 3), [f"{n % 2**16:04x}" for n in NUMBERS]


def outcome(read, *arguments, **options):
    """None for a refusal."""
    try:
        return read(*arguments, **options)
    except hwsim.HwsimError as error:
        message = str(error)
    assert 0 < len(message) < 2000
    return None


def written(write):
    write(file := io.BytesIO())
    return file.getvalue()


def signed(digits, radix):
    return (int(digits, radix) + 2**15) % 2**16 - 2**15


def plain_dump(radix):
    def read(data):
        text = re.sub(r"\r\n?", "\n", data.decode("ascii"))
        assert not re.search(r"0[xb]\w|[,;\"]" + "|-" * (radix != 10), text)  # Ours reads more than $readmemh does.
        words = [word for word, _ in plain_reading(text, radix, 16)]
        assert all(abs(word or 0) <= 2**15 for word in words)
        return words

    return read


def plain_table(delimiter):
    def read(data):
        rows = list(csv.reader(io.StringIO(data.decode("ascii"), ""), delimiter=delimiter, strict=True))
        assert rows[0] == ["t", "out"]
        assert all(row[0].isdigit() for row in rows[1:] if row)
        return [Decimal(row[1].replace(",", ".")) for row in rows[1:] if row]

    return read


def plain_coe(data):
    pattern = rb"memory_initialization_radix=(\d+);\s*memory_initialization_vector=([^;]*);\s*"
    radix, words = re.fullmatch(pattern, data).groups()
    return [signed(word, int(radix)) for word in words.split(b",")]


def plain_mif(data):
    depth, body = re.fullmatch(
        rb"WIDTH=16;\s*DEPTH=(\d+);\s*CONTENT BEGIN((?:\s*\w+ : \w+;)*)\s*END;\s*", data
    ).groups()
    words = {int(address, 16): signed(word, 16) for address, word in re.findall(rb"(\w+) : (\w+);", body)}
    return [words.get(address) for address in range(int(depth))]


def plain_c(data):
    return [int(word, 0) for word in re.fullmatch(rb"[\w\s]+\[\] = \{([\d\s,-]*)\};\s*", data)[1].split(b",")]


WAVES_HEAD = (
    '$scope module tb $end\n$var reg 16 ! out $end\n$var reg 1 " clk $end\n$upscope $end\n$enddefinitions $end\n'
)


def plain_waves(data):
    step = r'#(\d+)\nb([01]+) !\n0"\n#(\d+)\n1"\n'
    body = data.decode("ascii").removeprefix(WAVES_HEAD)
    assert re.fullmatch(f"(?:{step})*", body)
    steps = re.findall(step, body)
    assert (np.diff([int(time) for low, _, high in steps for time in (low, high)]) > 0).all()
    return [signed(word, 2) for _, word, _ in steps]


def each(line):
    return "".join(line.format(i=i, n=n, word=n % 2**16, low=10 * i, high=10 * i + 5) for i, n in enumerate(NUMBERS))


def unchanged(data):
    """Zipped files that are joined are one file."""
    assert data.count(b"\x1f\x8b\x08") < 2
    return NUMBERS


FILES = {
    "a.hex": (f"// sums\n@0\n{each('{word:04x} /* {i} */ ')}\n", {}, plain_dump(16)),
    "a.memb": (each("{word:016b}\r\n"), {}, plain_dump(2)),
    "a.dec": (each("{n:6}\n"), {"signed": True}, plain_dump(10)),
    "a.txt": (each("16'h{word:04x} "), {}, None),
    "a.csv": ("t,out\n" + each('{i},"{n}"\n'), {"name": "out", "signed": True}, plain_table(",")),
    "b.csv": ("t;out\n" + each("{i};{n},0\r\n"), {"name": "out", "signed": True}, plain_table(";")),
    "utf16.tsv": (("t\tout\n" + each("{i}\t{n}\n")).encode("utf-16"), {"name": "out"}, None),
    "a.coe": (f"memory_initialization_radix=16;\nmemory_initialization_vector=\n{','.join(HEX)};\n", {}, plain_coe),
    "a.mif": ("WIDTH=16;\nDEPTH=6;\nCONTENT BEGIN\n" + each("{i} : {word:x};\n") + "END;\n", {}, plain_mif),
    "a.h": (f"const int16_t out[] = {{{str(NUMBERS)[1:-1]}}};\n", {"signed": True}, plain_c),
    "a.mem": ("// format=mti addressradix=d dataradix=h\n" + each("{i}: {word:04x}\n"), {}, None),
    "a.vcd": (
        WAVES_HEAD + each('#{low}\nb{word:b} !\n0"\n#{high}\n1"\n'),
        {"name": "out", "clock": "clk"},
        plain_waves,
    ),
    "a.raw": (ARRAY.tobytes(), {}, lambda data: np.frombuffer(data, "<i2").tolist()),
    "a.npy": (
        written(lambda file: np.save(file, ARRAY)),
        {"signed": True},
        lambda x: list(np.load(io.BytesIO(x)).flat),
    ),
    "a.mat": (
        written(lambda file: savemat(file, {"out": ARRAY, "notes": np.array(["a"], object)})),
        {"name": "out"},
        None,
    ),
    "a.hex.gz": (gzip.compress(each("{word:04x}\n").encode(), mtime=0), {}, unchanged),
    "a.npz": (written(lambda file: np.savez_compressed(file, out=ARRAY)), {}, unchanged),
    "zipped.mat": (written(lambda file: savemat(file, {"out": ARRAY}, do_compression=True)), {}, unchanged),
    "a.pt": (written(lambda file: torch.save({"out": torch.from_numpy(ARRAY)}, file)), {}, unchanged),
}


def plainly(read, data):
    """None where a plain reader does not take the file."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return read and read(data)
    except (ValueError, TypeError, AssertionError, AttributeError, LookupError, ArithmeticError, csv.Error):
        return None


@pytest.mark.parametrize("name", FILES)
def test_damaged_dumps(name, tmp_path):
    (content, flags, plain), path = FILES[name], tmp_path / name
    path.write_bytes(content := content.encode() if isinstance(content, str) else content)
    assert listed(read_measurement(path, Word(16), Reading(**flags))) == NUMBERS
    assert plain is None or plainly(plain, content) == NUMBERS

    @settings(max_examples=EXAMPLES)
    @given(damaged(content))
    def check(data):
        path.write_bytes(data)
        outcome(read_measurement, path, None, Reading(name=flags.get("name")))
        if found := outcome(read_measurement, path, Word(16), Reading(**flags)):
            assert found.where(len(found.stored) - 1).startswith(str(path))
            # A word that is too wide for 16 bits stays so, and a plain reader has no rule for it.
            assert plainly(plain, data) in (None, listed(found)) or any("wider" in note for note in found.notes)

    check()


@pytest.mark.parametrize(
    "name", ["a.memb", "a.coe", "a.mif", "a.h", "a.mem", "a.vcd", "a.raw", "a.npy", "a.mat", "a.hex.gz"]
)
def test_no_file_that_is_cut_short_gives_other_numbers(name, tmp_path):
    (content, flags, _), path = FILES[name], tmp_path / name
    for size in range(len(content)):
        path.write_bytes(content[:size].encode() if isinstance(content, str) else content[:size])
        found = outcome(read_measurement, path, Word(16), Reading(**flags), count=len(NUMBERS))
        assert found is None or listed(found) == NUMBERS


def test_a_zipped_matlab_variable_must_reach_its_checksum(tmp_path):
    """Its last numbers are damaged, and so is the mark that ends the stream."""
    header, variable = FILES["zipped.mat"][0][:128], zlib.decompress(FILES["zipped.mat"][0][136:])
    zipper = zlib.compressobj()
    stream = zipper.compress(variable[:-6] + b"\1" * 6) + zipper.flush(zlib.Z_SYNC_FLUSH)
    (path := tmp_path / "a.mat").write_bytes(header + struct.pack("<II", 15, len(stream)) + stream)
    with pytest.raises(hwsim.HwsimError, match="damaged"):
        read_measurement(path, Word(16))


def test_only_a_padded_dump_that_stops_within_a_line_is_taken_for_cut(tmp_path):
    for content in ("00 0a 1b 2\n", "10 1a 1b 2", "0x10 0x1a 0x1b 0x2", "00 0a 1b 2 // end", "1b 2"):
        (path := tmp_path / "a.hex").write_text(content)
        assert listed(read_measurement(path, Word(8)))[-2:] == [27, 2]
    path.write_text("00\n0a\n1b\n2")
    with pytest.raises(hwsim.HwsimError, match="line 4: the last word is shorter"):
        read_measurement(path, Word(8))


ADC_LOG = "chip,column,ideal,code,count\n" + "".join(
    f"A,{column},{12 * code - 60 + near},{code},{9 - abs(near)}\n"
    for column, code in enumerate((1, 4, 5, 9))
    for near in (-8, 0, 6)
)
CELL_LOG = "time (s);target (uS);conductance (uS)\n" + "".join(f"{10 ** (i % 2)};5;4,{i}\n" for i in range(32))
MATRIX = "".join(",".join(map(str, np.roll([0.2, 0.6, 0.2, *[0] * 8], row))) + "\n" for row in (0, 4, 8))
LOGS = {
    "reads.csv": (ADC_LOG.encode(), "xnor-sram", {}),
    "cells.csv": (CELL_LOG.encode(), "pcm", {}),
    "matrix.csv": (MATRIX.encode(), "xnor-sram", {"sums": (-48, 48)}),
    "reads.mat": (
        written(
            lambda file: savemat(
                file, {"ideal": [-9, 0, 9], "code": [4, 5, 6], "count": [9, 8, 7], "chip": np.full(3, "A", object)}
            )
        ),
        "xnor-sram",
        {},
    ),
}


@pytest.mark.parametrize("name", LOGS)
def test_damaged_logs(name, tmp_path):
    (content, preset, options), path = LOGS[name], tmp_path / name
    spec = hwsim.accelerator(preset).spec

    def fitted():
        return json.dumps(fit(path, spec, **options).to_dict(), allow_nan=False)

    path.write_bytes(content)
    fitted()

    @settings(max_examples=EXAMPLES)
    @given(damaged(content))
    def check(data):
        path.write_bytes(data)
        outcome(fitted)

    check()


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exports")
    shutil.copytree(SAMPLES / "export-v1", folder / "whole")
    write_export(folder / "tiles", [TINY], Layout("tiles", skew=True, lanes="row", file_types=("npy", "hex")))
    operations = directed_operations(hwsim.accelerator("int8-only").spec)
    write_export(folder / "unit", [next(one for one in operations if "softmax" in one.name).part(slice(1))])
    return folder


def use(export, dumps):
    """What compare, trace and a bench's own script would ask of it."""
    document = compare(export, dumps, explain=False).to_dict()
    for unit in (opened := open_export(export)).units:
        document[unit.name] = unit.operation().computed()[0].tolist()
    for case in opened.cases:
        document[case.name] = trace_output(case.workload(with_results=False), 0, 0, 0).to_dict()
    return json.dumps(document, allow_nan=False)


@pytest.mark.parametrize("name", ["whole", "tiles", "unit"])
def test_damaged_manifests(name, exports, tmp_path):
    """Without their checksum, as early exports are."""
    manifest = json.loads((exports / name / "manifest.json").read_text()) | {"checksum": None}
    manifest["cases"] = [case | {"spec": {"array": case["spec"]["array"]}} for case in manifest["cases"][:1]]
    shutil.copytree(exports / name, tmp_path, dirs_exist_ok=True)
    (path := tmp_path / "manifest.json").write_text(json.dumps(manifest))
    assert json.loads(use(tmp_path, exports / name))["passes"]

    @settings(max_examples=EXAMPLES)
    @given(damaged_document(manifest))
    def check(document):
        path.write_text(json.dumps(document))
        outcome(use, tmp_path, exports / name)

    check()


@pytest.mark.parametrize("name", ["manifest.json", "case/inputs.npy", "case/accumulators.npy"])
def test_a_damaged_export_never_gives_other_results(name, exports, tmp_path):
    shutil.copytree(exports / "tiles", tmp_path, dirs_exist_ok=True)
    clean = use(tmp_path, dumps := exports / "tiles/case/accumulators.npy")

    @settings(max_examples=EXAMPLES)
    @given(damaged((tmp_path / name).read_bytes()))
    def check(data):
        (tmp_path / name).write_bytes(data)
        assert outcome(use, tmp_path, dumps) in (None, clean)

    check()
