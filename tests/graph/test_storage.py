"""Saved programs."""

import json
import os

import pytest
import torch
from safetensors import safe_open
from safetensors.numpy import load_file, save_file
from torch import nn

import hwsim
from hwsim.graph import storage
from tests.support import SAMPLES
from tests.support.networks import compiled, digest


@pytest.fixture(scope="module")
def sim():
    return compiled(nn.Sequential(nn.Linear(8, 4), nn.GELU()), torch.randn(4, 8))


@pytest.fixture(scope="module")
def saved(sim, tmp_path_factory):
    path = tmp_path_factory.mktemp("programs") / "p.hwsim"
    sim.save(path)
    return path


@pytest.mark.parametrize("kernels", ["vector", "portable"])
def test_a_stored_version_1_program_gives_its_recorded_bits(kernels, digits):
    """The sample was saved on an AVX-512 machine, so this also checks other CPUs against that one."""
    sim = hwsim.load(SAMPLES / "program-v1.hwsim", kernels=kernels)
    assert digest(sim(digits.images)) == (SAMPLES / "program-v1.sha256").read_text().strip()
    assert sim.chip == hwsim.accelerator(SAMPLES / "spec-v1.yaml", kernels=kernels)


def test_the_file_is_plain_safetensors_and_json(saved):
    with safe_open(saved, "numpy") as file:
        header = file.metadata()
    assert header["version"] == "1"
    assert json.loads(header["graph"])["Program"]["spec"]["Spec"]["accumulator"]["bits"] == 32
    (plain := saved.with_name("plain")).touch()
    assert saved.stat().st_mode == plain.stat().st_mode


def test_a_failed_save_leaves_the_old_file(sim, tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    (path := tmp_path / "p.hwsim").write_text("old")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(hwsim.HwsimError, match=r"cannot write .*p\.hwsim: No space left"):
        sim.save(path)
    assert [(p.name, p.read_text()) for p in tmp_path.iterdir()] == [("p.hwsim", "old")]


def test_other_files_are_told_apart(saved, tmp_path):
    path = tmp_path / "other"
    for header, message in (
        (None, "not a saved hwsim program"),
        ({"kind": storage.KIND, "version": "2"}, "of version 2"),
    ):
        save_file(load_file(saved), path, header)
        with pytest.raises(hwsim.HwsimError, match=message):
            hwsim.load(path)
    with pytest.raises(hwsim.HwsimError, match="no such file"):
        hwsim.load(tmp_path / "missing")
