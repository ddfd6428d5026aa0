"""The keys that decide a float datapath's corner cases, and saved files that lack them."""

from pathlib import Path

import numpy as np
import pytest
import torch

import hwsim
from hwsim.spec import load_spec
from hwsim.verify.trial import same
from tests.support.strategies import KERNELS

SAMPLES = Path(__file__).parent.parent / "samples"
CANCELLING = [128, -(2**-10)], [128, 2**-10], -16384
# For each key: a preset, another value, a dot product (a, b, c), and its result with the preset's value and the other.
CORNERS = {
    "tree.order": ("x86-bf16", None, ([-1, 2**-24], [1, 1], 1), 0, 2**-24),
    "tree.signed_zero": ("cdna1-fp16", True, ([-0.0, 0], [1, -1], -0.0), 0, -0.0),
    "inputs.flush_to_positive": ("x86-bf16", True, ([-(2**-130)], [1], -0.0), -0.0, 0),
    "weights.flush_to_positive": ("x86-bf16", True, ([1], [-(2**-130)], -0.0), -0.0, 0),
    "accumulator.flush_c": ("x86-bf16", "never", ([2**-126], [1], 2**-130), 2**-126, 17 * 2**-130),
    # A Zen 5 gives this 0.
    "accumulator.tininess": ("x86-bf16", "result", ([-(2**-75)], [2**-75], 2**-126), 0, 2**-126),
    "fused.exponent_floor": ("h100-bf16", None, ([2**-70, -(2**-80)], [2**-70, 2**-80], 0), 2**-140, 511 * 2**-149),
    "fused.group_size": ("cdna3-fp8", None, CANCELLING, -(2**-10), 0),
    "fused.exact_groups": ("cdna3-fp8", True, CANCELLING, -(2**-10), -(2**-18)),
    "fused.sum_rounding": ("cdna3-fp8", "toward_zero", CANCELLING, -(2**-10), 0),
    "fused.sum_bits": ("cdna3-fp16", 32, ([2**-12, 2**-16], [2**-12, 2**-16], 1), 1, 1 + 2**-23),
    "fused.max_addend_shift": ("cdna3-fp8", None, ([1], [1], -(2**-30)), 1, 1 - 2**-24),
    "fused.product_overflow": ("cdna3-bf16", False, ([2.0**64, -(2.0**64)], [2.0**64] * 2, 0), np.nan, 0),
    "fused.always_to_infinity": ("h100-bf16", True, ([2.0**64], [2.0**64], 0), 2**128 - 2**104, np.inf),
    "fused.negative_zero": ("cdna3-bf16", False, ([-(2**-100)], [2**-100], 0), -0.0, 0),
}


@pytest.mark.parametrize("kernels", ["reference", KERNELS[-1]])
@pytest.mark.parametrize("key", CORNERS)
def test_a_key_decides_its_corner(key, kernels):
    preset, other, operands, *expected = CORNERS[key]
    for changes, value in zip(({}, {key: other}), expected, strict=True):
        assert same(hwsim.accelerator(preset, changes, kernels=kernels).matmul(*operands).values, float(value))


def test_a_partial_sum_follows_the_accumulator_until_it_gets_a_format():
    assert load_spec("b200-fp8", {"accumulator.format": "fp16"}).partial.format == "fp16"
    own = load_spec("b200-fp8", {"partial.format": "bf16"})
    assert own.partial.format == load_spec(own, {"accumulator.format": "fp16"}).partial.format == "bf16"


def test_files_saved_without_these_keys_keep_their_bits(tmp_path):
    """The first release saved both files from fp16 with the changes below, and gave these bits."""
    x, weights, bias = [[0.0, 0], [1, 0]], [[-1, 2**-14], [-1, 0]], [-0.0, 2**-20]
    saved, sim = hwsim.accelerator(SAMPLES / "float-v1.yaml"), hwsim.load(SAMPLES / "float-v1.hwsim")
    saved.save(tmp_path / "again.yaml")
    for chip in (saved, hwsim.accelerator(tmp_path / "again.yaml")):
        assert chip.matmul(x, weights, bias).codes.tolist() == [[0, 0], [0xBC00, 0x410]]
    assert sim(torch.tensor(x)).numpy().astype(np.float16).view(np.uint16).tolist() == [[0, 0], [0xBC00, 0x410]]
    changes = {"tree.size": 2, "accumulator.flush_subnormals": True}
    assert hwsim.accelerator("fp16", changes).matmul(x, weights, bias).codes.tolist() == [[0x8000, 0], [0xBC00, 0x400]]
