"""Each limit on a measurement file refuses what lies past it. Most are lowered here, to keep the files small."""

import gzip
import os
import pkgutil
import tracemalloc

import numpy as np
import pytest
import torch
from scipy.io import savemat

from hwsim.errors import HwsimError
from hwsim.io import text
from hwsim.verify.measurements import Reading, read_measurement, read_table
from hwsim.verify.words import Word
from tests.verify.test_damaged_measurements import written

ZEROS = np.zeros(2000, np.int8)
SIGNAL, CHANGE = b"$var reg 8 ! q $end\n", b"$enddefinitions $end\n#0 b1 !\n"
MIF = b"WIDTH=8; DEPTH=999; CONTENT BEGIN %s END;"


def saved_by_torch(value):
    return written(lambda file: torch.save(value, file))


def zipped_by_matlab(value):
    return written(lambda file: savemat(file, {"q": value}, do_compression=True))


LOWERED = {
    "line.hex.gz": ("text.MAX_LINE_BYTES", gzip.compress(b"0" * 2000), "a line longer"),
    "comments.hex": ("tokens.MAX_WORDLESS_BYTES", b"// 1\n" * 400 + b"01\n", "without a number"),
    "words.hex": ("contents.MAX_WORDS", b"01\n" * 1001, "1,000 words"),
    "wide.hex": ("contents.MAX_ARRAY_BYTES", b"0" * 200 + b"\n01" * 10 + b"\n", "11 words of 100 bytes"),
    "columns.csv": ("layout.MAX_COLUMNS", b"1," * 1000 + b"1\n", "1,000 columns"),
    "a.coe.gz": (
        "memory_files.MAX_WHOLE_BYTES",
        gzip.compress(b"radix=2;\ncoefdata=" + b"0,\n" * 400 + b"0;"),
        "is larger",
    ),
    "ranges.mif": ("memory_files.MAX_WORDS", MIF % (b"[0..ff]: 0;" * 4), "the ranges are past"),
    "a.raw.gz": ("reader.MAX_ARRAY_BYTES", gzip.compress(ZEROS.tobytes()), "is larger"),
    "a.npz": ("contents.MAX_WORDS", written(lambda file: np.savez_compressed(file, q=ZEROS)), "1,000 words"),
    "a.mat": ("array_files.MAX_ARRAY_BYTES", zipped_by_matlab(ZEROS), "is over"),
    "a.pt": ("array_files.MAX_ARRAY_BYTES", saved_by_torch({"q": torch.zeros(500)}), "is over"),
    "lists.pt": ("array_files.MAX_ITEMS", saved_by_torch({"q": torch.ones(1), "a": [[0] * 40] * 40}), "1,000 items"),
    "scopes.vcd": ("waveforms.MAX_VCD_NAME_LENGTH", b"$scope module a $end\n" * 501 + SIGNAL + CHANGE, "nests"),
    "signals.vcd": ("waveforms.MAX_VCD_SIGNALS", SIGNAL * 1001 + CHANGE, "1,000 signals"),
    "names.vcd": ("waveforms.MAX_VCD_NAMES_BYTES", SIGNAL * 1001 + CHANGE, "names together"),
    "comment.vcd": (
        "waveforms.MAX_VCD_TOKEN_BYTES",
        b"$comment " + b"a\n" * 999 + b"$end\n" + SIGNAL + CHANGE,
        "longer",
    ),
}


@pytest.mark.parametrize("name", LOWERED)
def test_a_file_that_is_read_is_refused_under_a_lower_limit(name, tmp_path, monkeypatch):
    limit, content, message = LOWERED[name]
    (path := tmp_path / name).write_bytes(content)
    reading = Reading(name="q" if path.suffix in (".vcd", ".pt") else None)
    monkeypatch.setattr(text, "CHUNK_BYTES", 256)
    read_measurement(path, Word(8), reading)
    module, constant = limit.split(".")
    package = "hwsim.io" if module == "text" else "hwsim.verify.measurements"
    monkeypatch.setattr(pkgutil.resolve_name(f"{package}.{module}"), constant, 1000)
    with pytest.raises(HwsimError, match=message):
        read_measurement(path, Word(8), reading)


CLAIMS = {
    "address.hex": (b"@7ffffff 01\n", "16,777,216 words unwritten"),
    "far.hex": (b"@" + b"f" * 99 + b" 01\n", "134,217,728 words"),
    "literal.txt": (b"999999999'h1\n", "65,536 bits"),
    "depth.mif": (b"WIDTH=65536; DEPTH=16000000; CONTENT BEGIN 0: 0; END;", "1,024 MiB"),
    "range.mif": (b"WIDTH=8; DEPTH=134217728; CONTENT BEGIN [0..7ffffff]: 0; END;", "the ranges are past"),
    "bus.vcd": (SIGNAL.replace(b"8", b"9" * 11) + CHANGE, "65,536 bits"),
    "expanded.pt": (saved_by_torch(torch.zeros(1).expand(1 << 40)), "134,217,728 words"),
}


@pytest.mark.parametrize("name", CLAIMS)
def test_a_small_file_that_claims_much_takes_no_memory(name, tmp_path):
    content, message = CLAIMS[name]
    (path := tmp_path / name).write_bytes(content)
    tracemalloc.start()
    try:
        with pytest.raises(HwsimError, match=message):
            read_measurement(path, Word(8), Reading(name="q" if path.suffix == ".vcd" else None))
        assert tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()


def test_a_huge_file_and_a_pipe_are_not_opened(tmp_path):
    (path := tmp_path / "a.hex").touch()
    os.truncate(path, (4 << 30) + 1)
    with pytest.raises(HwsimError, match="larger than the limit of 4,096 MiB"):
        read_measurement(path, Word(8))
    path.unlink()
    os.mkfifo(path)
    with pytest.raises(HwsimError, match="no ordinary file"):
        read_measurement(path, Word(8))


def test_a_table_of_too_many_arrays(tmp_path):
    np.savez(tmp_path / "a.npz", *[ZEROS[:2]] * 1025)
    with pytest.raises(HwsimError, match="1,025 arrays"):
        read_table(tmp_path / "a.npz")
