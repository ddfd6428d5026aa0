"""The command line, as a user types it."""

import json
import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image

from hwsim.cli import first_steps
from hwsim.models.zoo import load_builtin

MODELS = """
import torch
from torch import nn

def small():
    print("building")
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 10))

def poisoned():
    model = small()
    model[4].weight.data[1, 2] = torch.nan
    return model

class Branching(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x
"""


@pytest.fixture
def folder(tmp_path, monkeypatch, digits):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "net.py").write_text(MODELS)
    np.savez("digits.npz", inputs=digits.images[:50], labels=digits.labels[:50])
    np.save("nan.npy", np.where(np.arange(8) == 3, np.nan, digits.images[:4]))
    for name in ("images", "broken", "missing"):
        (tmp_path / name).mkdir()
        for i in range(3):
            Image.fromarray((255 * digits.images[i, 0]).byte().numpy()).save(f"{name}/{i}.png")
    (tmp_path / "broken/2.png").write_bytes(b"\x89PNG and no more")
    (tmp_path / "missing/labels.csv").write_text("path,label\n0.png,1\nlost.png,2\n")


def test_run_prints_accuracy_and_a_row_for_each_layer(hwsim_cli):
    shown = hwsim_cli("run digits-vit --limit 100").out
    assert re.search(r"float +\d+\.\d\d% .*\nsimulated +\d+\.\d\d%", shown)
    assert re.search(r"blocks\.0\.attn\.scores +3×\(17×16×17\) +13,872 +378 +14% +\d+ +\d+ +0 +\d\d\.\d\n", shown)
    assert "In float: layer_norm ×7, softmax ×3, gelu ×3" in shown


def test_the_hash_survives_saving_and_every_way_of_running(hwsim_cli, folder, use_threads):
    first = json.loads(hwsim_cli("run digits-resnet --hw NVDLA --data digits.npz --save p.hwsim --json").out)
    assert (first["samples"], len(first["layers"]), first["float_ops"]) == (50, 10, [])
    assert min(first["float"]["top1"], first["simulated"]["top1"], first["agreement"]) >= 0.96
    again = json.loads(
        hwsim_cli("run p.hwsim --data digits.npz --batch-size 1 --threads 2 --kernels portable --json").out
    )
    assert (again["output_sha256"], again["float"], again["agreement"]) == (
        first["output_sha256"],
        None,
        None,
    )
    narrow = json.loads(hwsim_cli("run p.hwsim --limit 50 --set accumulator.bits=12 --json").out)
    assert narrow["overflows"] > 0
    assert narrow["output_sha256"] != first["output_sha256"]


def test_a_function_on_unlabelled_images_says_which_it_scored(hwsim_cli, folder):
    line = "run net.py:small --data images --preprocess imagenet --image-size 16"
    done = hwsim_cli(f"{line} --json")
    document = json.loads(done.out)
    assert (document["samples"], document["simulated"]["top1"], document["layers"][0]["shape"]["m"]) == (2, None, 196)
    assert "without --calibration" in done.err
    assert "Scored: samples 1 to 2;" in hwsim_cli(line).out


def test_a_pt2_file_with_a_fixed_batch(hwsim_cli, folder, digits):
    torch.export.save(torch.export.export(load_builtin("digits-resnet"), (digits.images[:4].clone(),)), "net.pt2")
    document = json.loads(hwsim_cli("run net.pt2 --data digits.npz --calibration digits.npz --limit 19 --json").out)
    assert (document["samples"], document["agreement"]) == (19, 1.0)


def test_resnet_18_on_real_photos(hwsim_cli, photos):
    line = f"run microsoft/resnet-18 --data {photos}/eval --calibration {photos}/calibration --calibration-limit 24"
    done = hwsim_cli(f"{line} --limit 32 --json")
    if done.status and "resnet-18" in done.err:
        pytest.skip(done.err)
    document = json.loads(done.out)
    assert document["agreement"] >= 0.9
    assert (document["macs"], document["overflows"], document["float_ops"]) == (1_814_073_344, 0, [])
    assert min(layer["sqnr_db"] for layer in document["layers"]) > 15


def test_presets_are_listed_and_printed_ready_to_edit(hwsim_cli, folder, tmp_path):
    listed = {preset["name"] for preset in json.loads(hwsim_cli("presets --json").out)}
    assert listed >= {"int8", "gemmini-ws", "gemmini-os", "nvdla", "tflite"}
    assert "nvdla" in hwsim_cli("presets").out
    text = hwsim_cli("presets gemmini-os").out
    assert text.startswith("# Gemmini")
    (tmp_path / "mine.yaml").write_text(text.replace("bits: 20", "bits: 18"))
    assert json.loads(hwsim_cli("presets mine.yaml --set partial.terms=4 --json").out)["partial"]["bits"] == 18


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run digits-resnet --set acumulator.bits=16", "did you mean 'accumulator.bits'"),
        ("run digits-resnet --set accumulator.bits", "not KEY=VALUE"),
        ("run digits-resnet --set accumulator.bits=99", "from 2 to 64"),
        ("run digits-resnet --hw gemini-ws", "did you mean 'gemmini-ws'"),
        ("run digits-resnet --hw chip.yaml", "cannot read chip.yaml"),
        ("run digits-resnet --limit 0", "--limit"),
        ("run digits-resnet --limt 4", "--limit"),
        ("run digits-resnet --save nowhere/p.hwsim", "cannot write nowhere/p.hwsim"),
        ("run digits-resnt", "did you mean 'digits-resnet'"),
        ("run net.py:small", "--data"),
        ("run lost.hwsim", "lost.hwsim"),
        ("run digits-resnet --data broken", "2.png"),
        ("run digits-resnet --data missing", "lost.png"),
        ("run digits-resnet --calibration nan.npy", "nan.npy.*layer conv1"),
        ("run net.py:poisoned --data images --preprocess unit", r"layer 4: weight\[1, 2\] = nan"),
        ("run net.py:Branching --data digits.npz", "net.py, line .*torch.where"),
        ("run net.py:small --data digits.npz", r"fails on inputs of shape \(8, 1, 8, 8\)"),
        ("rnu", "rnu"),
    ],
)
def test_bad_input_gets_one_line_and_status_2(line, message, hwsim_cli, folder):
    done = hwsim_cli(line)
    assert (done.status, done.out) == (2, "")
    [said] = (text for text in done.err.splitlines() if not re.fullmatch(r"building|\w+: \d+ of \d+", text))
    assert re.match(f"error: .*{message}", said)


def test_the_installed_command_warns_that_some_models_run_code():
    command = shutil.which("hwsim", path=sys.prefix + "/bin") or shutil.which("hwsim")
    shown = subprocess.run([command, "run", "--help"], capture_output=True, text=True, check=True).stdout
    assert "file.py:function runs code" in " ".join(shown.split())


def test_the_demo_shows_accuracy_holding_and_collapsing(hwsim_cli):
    rows = re.findall(r"(\d+) bits +([\d.]+)% +(\S+)", hwsim_cli("demo").out)
    widest, narrowest = ([row for row in rows if row[0] == bits] for bits in (rows[0][0], rows[-1][0]))
    assert [(float(top1) > 97, overflows) for _, top1, overflows in widest] == [(True, "0")] * 2
    assert [float(top1) < 30 for _, top1, _ in narrowest] == [True] * 2


@pytest.mark.parametrize("executable", [None, "no-such-python"])
def test_the_demo_needs_no_second_interpreter(executable, monkeypatch, use_threads):
    use_threads(2)
    monkeypatch.setattr(sys, "executable", executable)
    with pytest.raises(ZeroDivisionError), first_steps._compiling_ahead():
        raise ZeroDivisionError  # The block runs, and its own errors pass through.


@pytest.mark.parametrize("encoding", ["cp1252", "ascii"])
def test_a_pipe_that_is_not_utf_8(encoding):
    def printed(*arguments):
        command, env = [sys.executable, "-m", "hwsim", *arguments], os.environ | {"PYTHONIOENCODING": encoding}
        return subprocess.run(command, env=env, capture_output=True, check=True).stdout

    assert b"gemmini-ws" in printed("presets")
    assert "−1 Ω" in printed("presets", "int8", "--set", "description=−1 Ω").decode()
