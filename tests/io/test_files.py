"""Reading text, and writing whole files or none."""

import json
import os
import shutil

import numpy as np
import pytest

from hwsim.errors import FileError, HwsimWarning
from hwsim.explore.store import Store
from hwsim.graph.storage import load_program, save_program
from hwsim.io.text import read_text
from hwsim.io.writing import replacing
from hwsim.spec import load_spec
from hwsim.spec.reading import save_spec
from tests.support import SAMPLES

KEY = "76c74db411a97fee7ebca0d74f9733a5"


def test_one_bad_byte_does_not_turn_utf8_into_windows_1252(tmp_path):
    (path := tmp_path / "a.txt").write_bytes("déjà vu\ncafé".encode()[:-1])
    with pytest.raises(FileError, match="UTF-8 only in part"):
        read_text(path, 100)
    path.write_bytes("déjà vu\r\ncafé".encode("cp1252"))
    assert read_text(path, 100) == "déjà vu\ncafé"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_a_byte_order_mark_alone_is_no_text(tmp_path, encoding):
    (path := tmp_path / "a.txt").write_bytes("\ufeff".encode(encoding))
    assert read_text(path, 100) == ""


def test_a_replaced_file_keeps_its_mode_and_its_links(tmp_path):
    (target := tmp_path / "target").touch(0o600)
    (link := tmp_path / "link").symlink_to(target)
    with replacing(link) as scratch:
        scratch.write_text("new")
    assert (target.read_text(), target.stat().st_mode & 0o777, link.is_symlink()) == ("new", 0o600, True)


def test_a_pipe_is_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(FileError, match="a device or a pipe"), replacing(tmp_path / "pipe"):
        pass


def spec_with_an_array(path):
    save_spec(load_spec("pcm", {"adc.thresholds": np.arange(4095)}), path)


WRITERS = {
    "chip.yaml": spec_with_an_array,
    "p.hwsim": lambda path: save_program(load_program(SAMPLES / "program-v1.hwsim"), path),
    "point-a.json": lambda path: Store(path.parent).put("a", {}),
}


@pytest.mark.parametrize("step", ["fsync", "replace"])
@pytest.mark.parametrize("name", WRITERS)
def test_ctrl_c_leaves_the_folder_as_it_was(name, step, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    def contents():
        return {file.name: file.read_bytes() for file in tmp_path.iterdir()}

    Store(tmp_path)
    (tmp_path / name).write_text("old")
    before = contents()
    monkeypatch.setattr(os, step, interrupt)
    with pytest.raises(KeyboardInterrupt):
        WRITERS[name](tmp_path / name)
    assert contents() == before


def test_a_point_with_a_checksum_may_be_laid_out_anew_but_not_changed(tmp_path):
    store = Store(shutil.copytree(SAMPLES / "sweep-v1-sha256", tmp_path / "store"))
    file, without_checksum = store.path / f"point-{KEY}.json", Store(SAMPLES / "sweep-v1").get(KEY)
    assert without_checksum["samples"] == 40
    assert store.get(KEY) == without_checksum
    file.write_text(json.dumps(json.loads(file.read_text()), indent=2, sort_keys=True))
    assert store.get(KEY) == without_checksum
    file.write_text(file.read_text().replace('"samples": 40', '"samples": 41'))
    with pytest.warns(HwsimWarning, match="is damaged"):
        assert store.get(KEY) is None
