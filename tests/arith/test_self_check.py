"""Kernels for the host check themselves when they are compiled, and only then are kept on disk."""

import os
import subprocess
import sys

import numpy as np
import pytest

import hwsim
from hwsim.arith import self_check
from hwsim.arith.self_check import SelfCheck
from hwsim.arith.tile import instruction_sets
from hwsim.datapaths.analog import kernel as analog
from hwsim.datapaths.analog import placement
from hwsim.datapaths.floating import kernel as floating
from hwsim.datapaths.integer.kernels import direct, paired, staged, tiled
from hwsim.engine import rescaling
from hwsim.errors import SlowPathWarning
from hwsim.formats import kernels
from tests.support import ROOT

MODULES = direct, paired, tiled, staged, floating, rescaling, analog, placement, kernels
CHECKS = [x for module in MODULES for x in vars(module).values() if isinstance(x, SelfCheck)]
needs_vector_kernels = pytest.mark.skipif(len(instruction_sets()) == 1, reason="this CPU runs only portable kernels")

SCOREBOARD = """
import logging, sys
import numpy as np
import hwsim
from hwsim.arith.vector import Emitter

def miscompiled(self, name, result, *operands, call=Emitter.call):
    value = call(self, name, result, *operands)
    return self.builder.add(value, value) if "pmadd" in name else value

if "faulty" in sys.argv:
    Emitter.call = miscompiled
logging.basicConfig(stream=sys.stdout, format="%(message)s")
logging.getLogger("hwsim").setLevel(logging.INFO)
chip, (a, b) = hwsim.accelerator(), np.random.default_rng(0).integers(-128, 128, (2, 2, 16, 16))
print(all(np.array_equal(chip.matmul(x, b).values, x @ b) for x in [0 * a] + [a] * 200 * ("zeros" not in sys.argv)))
"""


def run(arguments, cache):
    where = {"cwd": ROOT, "env": os.environ | {"NUMBA_CACHE_DIR": str(cache)}}
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=True, **where)


@needs_vector_kernels
def test_a_miscompiled_kernel_gives_way_and_is_not_kept(tmp_path):
    assert run(["-c", SCOREBOARD, "faulty", "zeros"], tmp_path).stderr == ""  # Zeros hide the fault.
    faulty = run(["-c", SCOREBOARD, "faulty"], tmp_path)
    assert faulty.stdout.endswith("True\n")
    assert faulty.stderr.count("differs from the portable one") == 1
    sound, again = (run(["-c", SCOREBOARD], tmp_path) for _ in range(2))
    assert "compiling hwsim.datapaths.integer.loops.direct.accumulate" in sound.stdout
    assert (sound.stdout[-5:], sound.stderr) == ("True\n", "")
    assert again.stdout == "True\n"

    for damaged in tmp_path.rglob("*direct.accumulate*"):
        damaged.write_bytes(damaged.read_bytes()[:100])
    assert (
        run(["-c", SCOREBOARD], tmp_path).stdout
        == "compiling hwsim.datapaths.integer.loops.direct.accumulate\n" * 2 + "True\n"
    )


def test_a_command_says_once_that_it_compiles_and_the_next_compiles_nothing(tmp_path):
    code = "import hwsim.cli, numpy as np\n"
    code += "def job(*_, **__): hwsim.get_format('fp8_e4m3').encode(np.ones(9999, 'f'))\n"
    code += "hwsim.cli.app = job; hwsim.cli.main()"
    first, second = (run(["-c", code], tmp_path).stderr for _ in range(2))
    assert (first, second) == ("compiling kernels for this CPU; later runs reuse them\n", "")


def products(preset, settings, rows):
    chip, numbers = hwsim.accelerator(preset, settings), np.random.default_rng(0).normal(size=(rows + 37, 300))
    a = hwsim.quantize(numbers[:rows], chip.spec.inputs.format)
    return chip.matmul(a, hwsim.quantize(numbers[rows:].T, chip.spec.weights.format))


@needs_vector_kernels
@pytest.mark.parametrize(
    ("check", "job"),
    [
        (direct._DIRECT_CHECK, lambda: products("int8", {}, 2).values),
        (paired._PAIRED_CHECK, lambda: products("int8", {"accumulator.bits": 14}, 200).values),
        (tiled._TILED_CHECK, lambda: products("int8", {"product.drop_bits": 3}, 9).values),
        (staged._STAGED_CHECK, lambda: products("int8", {"product.bits": 12}, 9).values),
        (rescaling._CHECK, lambda: hwsim.accelerator().requantize(products("int8", {}, 9), 0.003).codes),
        (floating._CHECK, lambda: products("h100-fp8", {}, 9).values),
        (analog._CHECK, lambda: products("pcm", {}, 9).values),
        (placement._CHECK, lambda: placement.normal_at(1, np.arange(99))),
        (kernels.CHECK, lambda: hwsim.quantize(np.linspace(-9, 9, 8192, dtype=np.float32), "mxfp4").dequantize()),
    ],
    ids=lambda x: getattr(x, "job", ""),
)
def test_each_job_agrees_with_its_portable_twin_and_can_give_way(check, job, monkeypatch):
    expected = job()
    monkeypatch.setattr(check, "_numbers_owed", 10**9)
    np.testing.assert_array_equal(job(), expected)
    assert check._numbers_owed < 10**9
    assert not check.has_failed

    monkeypatch.setattr(check, "has_failed", False)
    monkeypatch.setattr(check, "_caches", [])
    same = self_check._are_same
    monkeypatch.setattr(self_check, "_are_same", lambda x, y: check.has_failed and same(x, y))
    for other in (x for x in CHECKS if x is not check):
        monkeypatch.setattr(other, "_numbers_owed", 0)
    with pytest.warns(SlowPathWarning, match=f"kernel for {check.job} differs"):
        np.testing.assert_array_equal(job(), expected)


@pytest.mark.parametrize(
    ("host", "portable"),
    [
        ((np.array([0.0]), 1), (np.array([-0.0]), 1)),
        ((np.ones(2), {"a": 1}), (np.ones(2), {"a": 2})),
        (None, np.ones(1)),
    ],
)
def test_a_sign_of_zero_or_a_count_is_a_difference(host, portable):
    check = SelfCheck("a test")
    check._numbers_owed = 1
    with pytest.warns(SlowPathWarning):
        assert check("avx2", lambda isa: portable if isa == "portable" else host) is portable
