"""The tensor-core presets against recordings of real chips."""

import pytest

import hwsim
from hwsim.spec import preset_names
from tests.support.recordings import read_all
from tests.support.strategies import KERNELS


@pytest.fixture(scope="module")
def recordings(real_data):
    return list(read_all(real_data("tensor-cores")))


@pytest.mark.parametrize("kernels", sorted({KERNELS[0], KERNELS[-1]}))
def test_every_recorded_output(recordings, kernels):
    assert (len(recordings), sum(one.d.size for one in recordings)) == (99, 454_129)
    assert {one.name: count for one in recordings if (count := one.mismatches(kernels=kernels))} == {}


def test_the_reference_on_the_first_of_each(recordings):
    def corner(one):
        """One row of a tile or a GEMM, or 20 dot products."""
        rows = (slice(20),) if one.d[0].size == 1 else (slice(1),) * (one.d.ndim - 1)
        b = one.b[rows[0]] if one.b.ndim > 2 else one.b[:, :2]
        return one._replace(
            a=one.a[rows], b=b, c=one.c if one.c is None else one.c[rows], d=one.d[rows][..., : b.shape[-1]]
        )

    assert [one.name for one in recordings if corner(one).mismatches(kernels="reference")] == []


def test_the_published_example_needs_no_data():
    fp16, fp32 = hwsim.get_format("fp16"), hwsim.get_format("fp32")
    a, b = fp16.decode([0xBD85, 0xBD37, 0xB0E6, 0xB5D0]), fp16.decode([0xB0D1, 0x3E6D, 0x4065, 0xB8E3])
    assert hwsim.accelerator("v100-fp16").matmul(a, b, fp32.decode(0x3F4C6B1F)).codes == 0xBF99EE40


@pytest.mark.parametrize("kernels", ["reference", KERNELS[-1]])
def test_the_exponent_floor_follows_the_result_format(kernels):
    def code(preset, settings, a, b):
        return hwsim.accelerator(preset, settings, kernels=kernels).matmul(a, b).codes

    half, tie = {"accumulator.format": "fp16"}, ([2.0**-13, 2.0**-24], [2.0**-12, 2.0**-24])
    assert [code("h100-fp16", half | changes, *tie) for changes in ({}, {"fused.exponent_floor": None})] == [0, 1]


def changes_to(spec):
    """Each parameter, with the nearest other settings."""
    size, fused = spec.tree.size, spec.fused
    return {
        "smaller block": [{"tree.size": size // 2}, {"tree.size": size - 1}],
        "larger block": [{"tree.size": size * 2}, {"tree.size": size + 1}],
        "alignment bits": [{"fused.alignment_bits": fused.alignment_bits + step} for step in (-1, 1)],
        "alignment rounding": [{"fused.rounding": mode} for mode in ("nearest_even", "floor", "odd")],
        "normalize": [{"fused.normalize": True}],
        "addend": [{"fused.addend": "late"}],
        "result bits": [
            {"fused.result_bits": bits}
            for bits in {fused.result_bits - 1, min(fused.result_bits + 1, 23)} - {fused.result_bits}
        ],
        "result rounding": [{"fused.result_rounding": mode} for mode in ("nearest_even", "floor", "odd")],
        "fp16 rounding": [{"accumulator.rounding": mode, "only": "fp16"} for mode in ("toward_zero", "nearest_away")],
        "subnormal operands": [{"inputs.flush_subnormals": True, "weights.flush_subnormals": True}],
        "subnormal results": [{"accumulator.flush_subnormals": True}],
        "infinity": [{"accumulator.overflow": "saturate"}],
        "NaN's code": [{"accumulator.nan": "quiet"}],
        "promotion": [{"partial.terms": terms, "only": "slow"} for terms in (112, 144)],
    }


def unpinned(preset, recordings):
    """The parameters for which some other setting reproduces all of the preset's recordings too."""
    own = [one for one in recordings if one.preset == preset]

    def is_noticed(change):
        settings = {key: value for key, value in change.items() if key != "only"}
        suited = (one for one in own if change.get("only", "") in one.name.split()[-1])
        return any(one.mismatches(settings) for one in suited)

    return {
        name
        for name, changes in changes_to(hwsim.accelerator(preset).spec).items()
        if not all(map(is_noticed, changes))
    }


ONLY_ADA_FP8_PINS = {"subnormal results", "infinity", "NaN's code", "promotion", "larger block"}
UNPINNED = {
    "ada-fp8": set(),
    **dict.fromkeys(["ada-fp16", "h100-fp16"], ONLY_ADA_FP8_PINS),
    "v100-fp16": ONLY_ADA_FP8_PINS | {"subnormal operands"},
    **{preset: ONLY_ADA_FP8_PINS | {"fp16 rounding"} for preset in ("a100-fp16", "b200-fp16")},
    "b200-fp8": (ONLY_ADA_FP8_PINS - {"larger block"})
    | {"alignment bits", "alignment rounding", "normalize", "addend", "result bits", "result rounding"},
    "h100-fp8": ONLY_ADA_FP8_PINS | {"fp16 rounding", "addend"},
    **{
        preset: ONLY_ADA_FP8_PINS
        | {"fp16 rounding", "subnormal operands"}
        | ({"smaller block"} if preset in ("h100-tf32", "b200-tf32") else set())
        for preset in (f"{chip}-{kind}" for chip in ("a100", "ada", "h100", "b200") for kind in ("bf16", "tf32"))
    },
}


def test_which_parameters_the_recordings_pin(recordings):
    """docs/presets.md has this table."""
    found = {preset: unpinned(preset, recordings) for preset in {one.preset for one in recordings}}
    assert found == UNPINNED
    assert set.intersection(*found.values()) == set()
    measured = {name for name in preset_names() if "Measured silicon" in hwsim.accelerator(name).spec.evidence}
    assert measured == {*found, "x86-bf16"}
