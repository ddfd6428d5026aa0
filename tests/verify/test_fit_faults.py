"""A broken or barely read column, or chip, is named, and does not spoil the figures of the others."""

import numpy as np
import pytest

from hwsim.errors import DataError
from hwsim.spec import load_spec
from hwsim.spec.arrays import array_of
from hwsim.verify.fitting import fit


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def convert(y):
    return np.clip(np.floor((y + 66) / 12), 0, 10).astype(int)


def bench(rng, columns=32, reads=1000, noise=4):
    """The sums, the ADC's inputs and the planted offsets."""
    ideal, offsets = 2 * rng.integers(-40, 41, (reads, columns)), rng.normal(0, 4, columns)
    return ideal, rng.normal(1, 0.05, columns) * ideal + offsets + rng.normal(0, noise, ideal.shape), offsets


def fit_columns(ideal, codes, hw="xnor-sram", **flags):
    return fit({"ideal": ideal, "code": codes, "column": np.arange(codes.shape[1])}, hw, **flags)


def faults_of(found):
    return {fault["column"]: fault["kind"] for fault in found.to_dict()["faults"]}


def test_stuck_bits_and_early_clipping_are_faults(rng):
    ideal, y, offsets = bench(rng)
    codes = convert(y)
    codes[:, :4] &= ~1
    codes[:, 4] &= ~2
    codes[:, 5] = np.minimum(codes[:, 5], 6)
    found = fit_columns(ideal, codes)
    assert faults_of(found) == dict.fromkeys(range(6), "misshapen")
    assert (found.offset, found.sigma) == pytest.approx((offsets[6:].mean(), 4), abs=0.15)
    assert (found.adequate, found.to_dict()["nonlinear"]) == (True, False)
    assert array_of(found.spec.columns.gain)[:6].min() > 0.4


def test_a_misfit_that_all_columns_share_is_no_fault(rng):
    ideal, y, _ = bench(rng, 16)
    found = fit_columns(ideal, convert(y + rng.choice([-14, 14], y.shape)))
    assert (faults_of(found), found.adequate) == ({}, False)


def test_bow_and_bend_are_bounded(rng):
    ideal, y, _ = bench(rng, 1)
    found = fit({"ideal": ideal, "code": np.minimum(convert(y), 6)}, "xnor-sram").to_dict()
    assert max(abs(found["bow"]), abs(found["bend"])) <= 30
    assert found["gain"] > 0.3


def test_comparators_with_a_narrow_range_are_fitted_alone(rng):
    ideal, offsets = 2 * rng.integers(-40, 41, (1000, 16)), rng.normal(0, 4, 16)
    codes = ideal + offsets + rng.normal(0, 5, ideal.shape) >= 0
    found = fit_columns(ideal, codes, load_spec("xnor-sram", {"adc.thresholds": [0], "adc.values": [-1, 1]}))
    assert array_of(found.spec.columns.offset)[:16] == pytest.approx(offsets, abs=2)
    assert found.sigma == pytest.approx(5, rel=0.1)


def test_a_table_takes_the_pooled_rows_where_its_column_was_not_read(rng):
    ideal, y, _ = bench(rng, 8)
    codes, column = convert(y + 12 * (np.arange(8) == 5)), np.broadcast_to(np.arange(8), y.shape)
    codes[:, 6] = 5
    kept = ~np.isin(column, (5, 6)) | (np.abs(ideal) <= 14)
    found = fit({"ideal": ideal[kept], "code": codes[kept], "column": column[kept]}, "xnor-sram", tabular=True)
    means, sums = array_of(found.spec.adc.table) @ np.arange(11), array_of(found.spec.adc.table_sums)
    assert means[5, sums == 50] == pytest.approx(5 + 50 / 12, abs=0.4)
    assert means[5, np.abs(sums) <= 14].mean() == pytest.approx(codes[kept[:, 5], 5].mean(), abs=0.2)
    assert (means[6] == 5).all()  # A dead column stays dead.
    assert any(note.startswith("1 columns were not read near") for note in found.to_dict()["notes"])


def fit_chips(ideal, codes):
    chips = np.arange(len(codes))[:, None, None]
    return fit({"ideal": ideal, "code": codes, "column": np.arange(codes.shape[2]), "chip": chips}, "xnor-sram")


@pytest.mark.parametrize("apart", [0, 8])
def test_a_term_that_a_whole_chip_shares_is_reported(rng, apart):
    ideal, whole = 2 * rng.integers(-40, 41, (4, 200, 16)), apart * np.array([-1, -0.5, 0.5, 1])
    y = ideal + whole[:, None, None] + rng.normal(0, 3, (4, 1, 16)) + rng.normal(0, 3, ideal.shape)
    found = fit_chips(ideal, convert(y))
    report = found.to_dict()
    assert report["spreads"]["between_chips"]["offset"] == pytest.approx(whole.std(ddof=1), abs=1)
    assert report["spreads"]["within_chips"]["offset"] == pytest.approx(3, rel=0.2)
    assert ["fit each --chip" in text for text in (str(report["notes"]), found.spec.evidence)] == [apart > 0] * 2


@pytest.mark.parametrize("chips", [2, 3])
def test_a_dead_chip_is_left_out(rng, chips):
    ideal = 2 * rng.integers(-40, 41, (chips, 300, 4))
    codes = convert(ideal + rng.normal(0, 3, ideal.shape))
    codes[0] = 5
    found = fit_chips(ideal, codes)
    assert (found.spec.columns.gain, found.spec.columns.gain_spread) == pytest.approx((1, 0), abs=0.02)
    assert found.notes == ("left out, since their codes do not follow the ideal sums: 0",)
    assert found.notes[0] in found.spec.evidence
    assert not found.adequate


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"ideal": [-200, 200] * 30, "code": [0, 10] * 30}, "clipped, so gain, offset and sigma cannot be estimated"),
        ({"ideal": ["a"] * 30, "code": [1] * 30}, "ideal holds something that is not a number"),
        ({"ideal": [1j] * 30, "code": 1}, "ideal holds complex numbers"),
        ({"ideal": [[1], [1, 2]], "code": [1, 2]}, "ideal has rows of different lengths"),
        ({"ideal": [1, 2, 3], "code": [1, 2]}, "shapes differ"),
        ({"time": ["soon"], "conductance": [1], "target": [1]}, "time holds something that is not a number"),
        ([[1], [0, 1]], "rows of different lengths"),
    ],
)
def test_arrays_that_cannot_be_fitted_say_why(data, message):
    with pytest.raises(DataError, match=message):
        fit(data, "xnor-sram")
