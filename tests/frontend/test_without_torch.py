"""A saved program on arrays needs no torch, and is a torch module for whoever has it."""

import copy
import hashlib
import json
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch

import hwsim
from hwsim.models.zoo import load_builtin, load_digits

SCRIPT = """
import hashlib, sys
import numpy as np, hwsim
from hwsim.cli import main
from hwsim.models.zoo import load_digits

sim, x = hwsim.load("net.hwsim").on({"array.rows": 8}), load_digits("test")[0][:4]
y = sim(x)
assert type(y) is np.ndarray and isinstance(sim, hwsim.Simulation) and not isinstance(sim, dict)
assert sim.report().samples == 4 and sim.trace(x)["head"].accumulators.shape == (4, 10) and "3 layers" in repr(sim)
print(hashlib.sha256(y).hexdigest())
try:
    main("run net.hwsim --data x.npz --threads 1 --costs --json".split())
except SystemExit as stop:
    assert stop.code == 0
assert "torch" not in sys.modules

import torch
assert isinstance(sim, torch.nn.Module) and type(sim(x)) is np.ndarray
seen = []
sim.register_forward_hook(lambda module, inputs, output: seen.append(output))
assert torch.nn.Sequential(sim).eval()(torch.from_numpy(x)) is seen[0] and not sim.state_dict()
"""


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path, (x, labels) = tmp_path_factory.mktemp("saved") / "net.hwsim", load_digits("test")
    sim = hwsim.compile(load_builtin("digits-bnn"), calibration=[x[:8]])
    sim.save(path)
    np.savez(path.with_name("x.npz"), inputs=x[:4], labels=labels[:4])
    return path, x[:4], copy.copy(sim)(x[:4])  # A copy of a compiled simulation gives tensors too.


def test_a_saved_program_runs_on_arrays_without_importing_torch(saved):
    path, _, expected = saved
    done = subprocess.run([sys.executable, "-c", SCRIPT], cwd=path.parent, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    digest, _, document = done.stdout.partition("\n")
    assert digest == json.loads(document)["output_sha256"] == hashlib.sha256(expected.numpy()).hexdigest()


def test_a_loaded_program_gives_a_tensor_for_a_tensor(saved):
    path, x, expected = saved
    sim = hwsim.load(path)
    assert torch.equal(sim(torch.from_numpy(x)), expected)
    assert sim(x).dtype == np.float32
    assert np.array_equal(sim(x), expected.numpy())


def test_a_loaded_program_is_a_torch_module(saved):
    path, x, expected = saved
    x, seen = torch.from_numpy(x), []
    assert torch.equal(torch.nn.Sequential(hwsim.load(path), torch.nn.ReLU()).eval()(x), expected.relu())
    sim = hwsim.load(path)
    shown = repr(sim)
    sim.register_forward_hook(lambda module, inputs, output: seen.append(output))
    assert sim.to("cpu") is sim
    assert (sim.training, [*sim.parameters()], repr(sim), hasattr(sim, "weight")) == (False, [], shown, False)
    for other in (sim, pickle.loads(pickle.dumps(sim)), copy.deepcopy(sim)):
        assert torch.equal(other(x), expected)
    assert len(seen) == 1


def test_a_subclass_has_parameters_and_overrides_as_any_module_does(saved):
    class Scaled(hwsim.Simulation):
        def __init__(self, program):
            super().__init__(program)
            self.gain = torch.nn.Parameter(torch.tensor(2.0))

        def __call__(self, x):
            return self.gain * super().__call__(x)

        def train(self, mode=True):
            return super().train(False)

    path, x, expected = saved
    sim = Scaled(hwsim.load(path).program).train()
    assert (list(sim.state_dict()), sim.training) == (["gain"], False)
    assert torch.equal(sim(torch.from_numpy(x)), 2 * expected)
