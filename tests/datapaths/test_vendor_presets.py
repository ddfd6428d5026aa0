"""The presets that rest on mmasim's models against mmasim itself."""

import numpy as np
import pytest

import hwsim
from hwsim.spec import load_spec, preset_names
from tests.support.strategies import KERNELS
from tests.support.vendor_models import INSTRUCTIONS, VARIANTS, by_hwsim, by_mmasim, differences, full_range


def test_each_preset_that_names_mmasim_is_compared_with_it():
    assert {name for name in preset_names() if "mmasim" in load_spec(name).evidence} == set(INSTRUCTIONS)


@pytest.mark.parametrize(
    ("preset", "changes", "instruction"), [*((x, {}, y) for x, y in INSTRUCTIONS.items()), *VARIANTS]
)
def test_a_preset_equals_mmasim(preset, changes, instruction):
    spec, rng = load_spec(preset, changes), np.random.default_rng(0)
    for kernels, count in ((KERNELS[-1], 2000), ("reference", 25)):
        cases = full_range(rng, spec, count, instruction.k)
        ours = by_hwsim(hwsim.Accelerator(spec, kernels), cases)
        assert not differences(spec, ours, by_mmasim(instruction, spec, cases)).any()
