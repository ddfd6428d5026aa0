"""Characterization patterns reach the sums that they claim, by this file's own arithmetic."""

from itertools import product

import numpy as np
import pytest

from hwsim.errors import SpecError
from hwsim.spec import load_spec
from hwsim.verify.vectors.characterization import characterization


def column_sums(case):
    """Read by physical column, with the macros side by side."""
    slicing = case.spec.slicing
    a, b = (case.operand(side).dequantize()[0] for side in ("inputs", "weights"))
    x = slicing.inputs.of(a).reshape(-1, a.shape[1] // slicing.active_rows, slicing.active_rows).swapaxes(0, 1)
    w = np.moveaxis(slicing.weights.of(b), 0, -1).reshape(len(x), slicing.active_rows, -1)
    return (x.astype(float) @ w.astype(float)).reshape(-1, w.shape[-1]).astype(int)


def all_sums(spec):
    return np.concatenate([column_sums(case) for case in characterization(spec)])


def test_every_sum_of_the_xnor_macro_comes_on_varied_rows():
    cases = characterization(load_spec("xnor-sram"), seed=1)
    a, b = ([case.operand(side).values[0] for case in cases] for side in ("inputs", "weights"))
    sums = np.concatenate([x @ w for x, w in zip(a, b, strict=True)])
    assert all(set(column) == set(range(-256, 257, 2)) for column in sums.T)
    vectors, repeats = np.unique(np.concatenate(a)[sums[:, 0] == 0], axis=0, return_counts=True)
    assert len(vectors) >= 8
    assert repeats.min() >= 2
    assert (np.abs(np.diff(vectors)).sum(1) > 100).all()  # A thermometer has one edge.
    assert abs(np.mean(b[0])) < 0.3

    again, other = (characterization(load_spec("xnor-sram"), seed)[0].operand("inputs").values[0] for seed in (1, 2))
    assert np.array_equal(again, a[0])
    assert not np.array_equal(other, a[0])


@pytest.mark.parametrize(
    ("mapping", "cell_bits", "dac_bits", "inputs", "weights", "more"),
    [
        ("twos_complement", 1, 1, "uint4", "int4", {}),
        ("twos_complement", 2, 2, "int4", "int4", {"macro.signed_inputs": "twos_complement"}),
        ("differential", 2, 1, "uint4", "int4", {}),
        ("differential", 2, 2, "int4", "int5", {"macro.active_rows": 4}),
        ("differential", None, 1, "uint2", "uint3", {"zero_points": "subtract"}),
        ("offset", 3, 1, "int3", "int4", {"macro.active_rows": 1}),
        ("xnor", 1, 2, "int4", "int3", {}),
    ],
)
def test_every_sum_that_can_occur_does_on_every_column(mapping, cell_bits, dac_bits, inputs, weights, more):
    macro = {"mapping": mapping, "cell_bits": cell_bits, "dac_bits": dac_bits, "count": 3}
    changes = {"array.rows": 8, "array.cols": 7, "inputs.format": inputs, "weights.format": weights, "macro": macro}
    spec = load_spec("sram-imc", changes).updated(more)
    slicing, sums = spec.slicing, all_sums(spec)
    x, w = (np.arange(port.number_format.low, port.number_format.high + 1) for port in (spec.inputs, spec.weights))
    if "zero_points" in more:
        x, w = np.r_[-x, x], np.r_[-w, w]
    slices = len(slicing.weights.digits)
    assert sums.shape[1] == 3 * (7 // slices) * slices
    for position, cells in enumerate(slicing.weights.of(w)):
        possible = set()
        for drives in slicing.inputs.of(x):
            terms, totals = set(np.outer(drives, cells).flat), {0}
            for _ in range(slicing.active_rows):
                totals = set(map(sum, product(totals, terms)))
            possible |= totals
        assert all(set(column) == possible for column in sums.T[position::slices])


def test_too_many_sums_are_covered_at_a_quarter_of_a_step():
    spec = load_spec("pcm", {"array.cols": 2, "adc.bits": 6, "adc.low": -310_000, "adc.high": 320_000})
    for column in all_sums(spec).T:
        inside = np.unique(np.clip(column, -310_000, 320_000))
        assert np.diff(inside).max() <= 1.1 * 10_000 / 4
        assert min(column.max(), -column.min()) >= 512 * 255 * 127


def test_patterns_state_the_range_that_they_assume():
    adc = characterization(load_spec("sram-imc", {"array.rows": 16}))[0].spec.adc
    assert adc.range == "fixed"
    with pytest.raises(SpecError, match="digital"):
        characterization(load_spec("int8"))
