"""Cells, noise and wires against published equations, AIHWKit, scipy and a circuit solver."""

import numpy as np
import pytest
import torch
from numpy.polynomial.polynomial import polyval
from scipy import stats

import hwsim
from hwsim.errors import OperandError
from tests.support.analog_oracles import (
    DAY,
    HOUR,
    RRAM_QUARTICS,
    YEAR,
    approximate_column,
    clipped_moments,
    line_current,
    rms,
    solved_column,
)

CELLS = (256, 256)
LARGEST_DIGIT = 128
# The statistical checks allow this many standard errors, and each false alarm has a chance of about 1e-5.
SIGMAS = 4.5
NOISE = 10_000


def conductances(preset, weight, overrides):
    """Of the positive cells of many pairs that hold one weight."""
    return hwsim.accelerator(preset, overrides).conductances(np.full(CELLS, weight, np.int8))[..., 0, 0].ravel()


def plain_macro(overrides):
    formats = {"inputs.format": "int8_narrow", "weights.format": "int8_narrow"}
    return hwsim.accelerator("int8", {"array.compute": "analog", "adc.bits": "ideal", **formats, **overrides})


def aihwkit(module):
    return pytest.importorskip(f"aihwkit.{module}", reason="needs pip install --no-deps aihwkit==1.1.0")


def test_pcm_check_values():
    programmed = conductances("pcm", 64, {"cells.flicker_noise": 0})
    assert (programmed.mean(), programmed.std()) == pytest.approx((12.5, 0.953), abs=0.012)
    aged = conductances("pcm", 64, {"cells.time": DAY})
    assert (aged.mean(), aged.std()) == pytest.approx((8.31, 1.03), abs=0.018)


def test_a_pcm_cell_keeps_its_drift_exponent():
    first, *later = (conductances("pcm", 64, {"cells.flicker_noise": 0, "cells.time": t}) for t in (0, HOUR, YEAR))
    early, late = (np.log(first / g) / np.log(1 + t / 20) for g, t in zip(later, (HOUR, YEAR), strict=True))
    np.testing.assert_allclose(early, late, atol=1e-3)
    assert (late.mean(), late.std()) == pytest.approx((0.049, 0.008), abs=2e-4)


@pytest.mark.parametrize("weight", [0, 8, 32, 64, 127])
@pytest.mark.parametrize(("time", "share_of_the_day"), [(1, 0), (DAY**0.5, 0.5), (DAY, 1)])
def test_rram_follows_its_quartics(weight, time, share_of_the_day):
    r = weight / LARGEST_DIGIT
    early, late = (polyval(r, RRAM_QUARTICS[t]) ** 2 for t in (1, DAY))
    mean, sigma = clipped_moments(40 * r, np.sqrt(early + share_of_the_day * (late - early)))
    g = conductances("rram", weight, {"cells.time": time})
    assert (g.mean(), g.std()) == pytest.approx((mean, sigma), abs=SIGMAS * sigma / np.sqrt(g.size))


@pytest.mark.parametrize("weight", [0, 4, 16, 64, 127])
@pytest.mark.parametrize(
    ("preset", "model", "g_max", "time"),
    [
        *(("pcm", "PCMLikeNoiseModel", 25, time) for time in (0, HOUR, DAY, YEAR)),
        *(("rram", "ReRamWan2022NoiseModel", 40, time) for time in (1, DAY)),
    ],
)
def test_cells_are_distributed_as_aihwkits(preset, model, g_max, time, weight):
    device = getattr(aihwkit("inference"), model)(g_max=g_max)
    ours = conductances(preset, weight, {"cells.time": time})
    target = torch.full(ours.shape, g_max * weight / LARGEST_DIGIT)
    programmed = device.apply_programming_noise_to_conductance(target)
    theirs = device.apply_drift_noise_to_conductance(programmed, device.generate_drift_coefficients(target), time)
    assert stats.ks_2samp(ours, theirs.numpy(), method="asymp").pvalue > 1e-5


def gains_after(time):
    """Weights; and what a PCM macro's outputs are then, as a multiple of the ideal, without and with compensation."""
    rng = np.random.default_rng(0)
    a, b = rng.integers(0, 256, (256, 256)), np.rint(np.clip(rng.normal(0, 40, CELLS), -128, 127)).astype(int)
    settings = {"adc.bits": "ideal", "adc.range": "full", "cells.time": time}
    chips = (hwsim.accelerator("pcm", {**settings, "cells.compensate_drift": on}) for on in (False, True))
    return b, *(np.vdot(chip.matmul(a, b).values / 1.0, a @ b) / np.vdot(a @ b / 1.0, a @ b) for chip in chips)


def test_compensation_scales_by_the_first_over_the_present_mean_output():
    b, bare, compensated = gains_after(YEAR)
    moments = {"cells.flicker_noise": 0}, {"cells.time": YEAR}
    first, present = (hwsim.accelerator("pcm", moment).conductances(b) @ [1, -1] for moment in moments)
    assert bare < 0.6
    assert compensated / bare == pytest.approx(np.abs(first).mean() / np.abs(present).mean(), rel=1e-4)


@pytest.mark.parametrize("time", [HOUR, DAY, YEAR])
def test_compensation_is_aihwkits(time):
    """On its cells and not its tile, which writes each net weight to a fresh pair before it applies drift."""
    device, compensation = aihwkit("inference").PCMLikeNoiseModel(), aihwkit("inference").GlobalDriftCompensation()
    b, bare, compensated = gains_after(time)
    target = torch.tensor(np.stack([b, -b]) * 25 / LARGEST_DIGIT).clamp(min=0)
    first = device.apply_programming_noise_to_conductance(target)
    present = device.apply_drift_noise_to_conductance(first, device.generate_drift_coefficients(target), time)
    theirs = compensation.apply(present[0] - present[1], compensation.readout(first[0] - first[1]))
    assert compensated / bare == pytest.approx(float(theirs), rel=0.004)


def noise_chip(overrides):
    return plain_macro({"reads.noise": NOISE, "array.rows": 2, "array.cols": 64, **overrides})


def test_read_noise_has_gaussian_tails():
    chip, a, b = noise_chip({}), np.zeros((2048, 2), np.int8), np.zeros((2, 1024), np.int8)
    batches, below, above = 16, np.zeros(4), np.zeros(4)
    limits = NOISE * np.arange(1, 5)
    for batch in range(batches):
        draws = chip.matmul(a, b, first_sample=batch * len(a)).values
        below += [np.count_nonzero(draws < -limit) for limit in limits]
        above += [np.count_nonzero(draws > limit) for limit in limits]
    tail = stats.binom(batches * draws.size, stats.norm.sf((limits + 0.5) / NOISE))
    np.testing.assert_array_less(np.abs([below, above] - tail.mean()) / tail.std(), SIGMAS)


def assert_unrelated(x, y):
    """Their sizes too, since draws that share bits can be uncorrelated and still dependent."""
    for view in (np.asarray, np.abs):
        assert abs(np.corrcoef(view(x).ravel(), view(y).ravel())[0, 1]) < SIGMAS / np.sqrt(x.size)


def test_neighbouring_reads_are_unrelated():
    def draws(read_seed):
        chip = noise_chip({"macro.dac_bits": 4, "macro.cell_bits": 4, "read_seed": read_seed})
        return chip.matmul(np.zeros((256, 4), np.int8), np.zeros((4, 256), np.int8)).conversions.codes().astype(float)

    first = draws(0)
    assert first.shape == (256, 256, 2, 2, 2)
    assert first.std() == pytest.approx(NOISE, rel=0.01)
    assert_unrelated(first, draws(1))
    for axis in range(first.ndim):
        along = np.moveaxis(first, axis, 0)
        assert_unrelated(along[1:], along[:-1])
    assert_unrelated(first[1:, :-1], first[:-1, 1:])
    assert_unrelated(first[:, :32], first[:, 32:64])  # The same columns of two macros.


def test_neighbouring_cells_and_chips_are_unrelated():
    first, second = (conductances("pcm", 64, {"seed": seed}).reshape(CELLS) - 12.5 for seed in (0, 1))
    for x, y in [(first, second), (first[1:], first[:-1]), (first[:, 1:], first[:, :-1]), (first[1:], second[:-1])]:
        assert_unrelated(x, y)


def with_ir_drop(x, w, cell_over_wire, overrides=()):
    settings = {"array.rows": len(w), "cells.g_max": 10, "macro.wire_resistance": 1e5 * cell_over_wire}
    a, b = (np.rint(127 * operand).astype(np.int8) for operand in (x, w))
    return plain_macro(settings | dict(overrides)).matmul(a, b).values / 127**2


def normal_weights(rng, rows):
    return np.rint(np.clip(rng.normal(0, 42, (rows, 32)), -127, 127)) / 127


def ratio_for(load, x, w):
    return load / (len(w) * np.mean(np.abs(x) @ np.abs(w)))


@pytest.mark.parametrize("rows", [20, 512])
@pytest.mark.parametrize("least_input", [0, -127])
@pytest.mark.parametrize("load", [0.1, 1])
def test_ir_drop_is_the_published_approximation(rows, least_input, load):
    rng = np.random.default_rng(0)
    x, w = rng.integers(least_input, 128, (8, rows)) / 127, normal_weights(rng, rows)
    expected = approximate_column(x, w, ratio := ratio_for(load, x, w))
    assert rms(with_ir_drop(x, w, ratio) - expected) < 0.01 * rms(x @ w - expected)


@pytest.mark.parametrize("kernels", ["vector", "reference"])
def test_a_load_past_the_approximation_is_refused_by_the_inputs_that_cause_it(kernels):
    """Each active row with a full weight and a full input adds 0.3 to the load: six rows pass and seven do not."""
    macro = {"array.rows": 16, "macro.active_rows": 8, "cells.g_max": 10, "macro.wire_resistance": 0.3e5 / 16}
    chip, a, b = plain_macro(macro).using(kernels), np.zeros((2, 3, 16), np.int8), np.zeros((2, 16, 2), np.int8)
    b[1, :, 1], a[..., 2:14] = -127, 127
    assert -12 < chip.matmul(a, b).values[1, 2, 1] / 127**2 < -6
    a[0, 2, 15] = 127  # This product's weights are zeros.
    chip.matmul(a, b)
    a[1, 2, 15] = -127
    with pytest.raises(OperandError, match=r"a load of 2\.1 on these inputs.*only up to 2; lower it"):
        chip.matmul(a, b)


def test_the_load_is_that_of_one_pass_over_a_convolutions_window():
    macro = {"array.rows": 9, "cells.g_max": 10, "macro.wire_resistance": 0.3e5 / 9, "macro.dac_bits": 1}
    chip, filters = plain_macro(macro), np.full((1, 1, 3, 3), 127, np.int8)
    chip.conv2d(np.ones((1, 1, 2, 3), np.int8), filters, padding=1)
    with pytest.raises(OperandError, match=r"a load of 2\.7 "):
        chip.conv2d(np.ones((1, 1, 3, 3), np.int8), filters, padding=1)


def test_rows_that_a_layer_leaves_empty_are_the_far_ones():
    rng = np.random.default_rng(0)
    x, w = rng.integers(0, 128, (8, 256)) / 127, normal_weights(rng, 256)
    x[:, 100:] = 0
    expected = approximate_column(x, w, ratio := ratio_for(1, x, w))
    found = with_ir_drop(x[:, :100], w[:100], ratio, {"array.rows": 256})
    assert rms(found - expected) < 0.01 * rms(x @ w - expected)


def test_the_circuit_solver_on_a_uniform_line():
    """A long one is a transmission line, whose current falls by tanh(√a)/√a."""
    rows, loads = 2000, np.array([0.1, 1, 10])
    g = loads[:, None] / rows**2 * np.ones(rows)
    np.testing.assert_allclose(line_current(g, g) / g.sum(1), np.tanh(loads**0.5) / loads**0.5, rtol=2e-3)


def test_the_circuit_solver_and_ir_drop_against_aihwkits_circuit():
    circuit = aihwkit("simulator.tiles.analog_mvm_irdrop_t").AnalogMVMIRDropT
    rng, rows = np.random.default_rng(0), 512
    x, w = rng.choice([-1.0, 1.0], (8, rows)), normal_weights(rng, rows)
    ratio = ratio_for(1, x, w)
    # Its last row is next to the ADC, it drives 0.4 ± 0.2 V, and it counts in µS and ohms.
    inputs, weights = torch.tensor(x).flip(1), torch.tensor(w).flip(0)
    pair = [weights.clamp(min=0), (-weights).clamp(min=0)]
    volts, megohms = circuit._thev_equiv(inputs, pair, 1, segments=rows, r_s=1e6 * ratio, use_extension=False)
    theirs = ((volts - 0.4) / megohms / 0.2).numpy()[..., 0]
    drop = rms(x @ w - theirs)
    assert rms(solved_column(x, w, ratio, shared_line=True) - theirs) < 0.005 * drop
    assert rms(with_ir_drop(x, w, ratio) - theirs) < 0.1 * drop


@pytest.mark.parametrize("load", [0.1, 0.5, 1, 1.99])
@pytest.mark.parametrize(("levels", "shared_line"), [((0, 1), False), ((-1, 1), True)])
def test_ir_drop_is_near_a_nodal_solve_for_binary_inputs(load, levels, shared_line):
    """`load` is that of the most loaded conversion."""
    rng = np.random.default_rng(0)
    x, w = rng.choice(levels, (8, 256)), normal_weights(rng, 256)
    ratio = load / (len(w) * np.max(np.abs(x) @ np.abs(w)))
    true = solved_column(x, w, ratio, shared_line)
    assert rms(with_ir_drop(x, w, ratio) - true) < 0.15 * rms(x @ w - true)


@pytest.mark.parametrize(
    ("levels", "signs", "gated", "factor"), [((-1, 1), np.asarray, True, 2), ((0, 1), np.abs, False, 0.5)]
)
def test_ir_drop_is_off_by_two_where_a_line_has_half_or_twice_the_assumed_load(levels, signs, gated, factor):
    rng = np.random.default_rng(0)
    x, w = rng.choice(levels, (8, 256)), signs(normal_weights(rng, 256))
    true = solved_column(x, w, ratio := ratio_for(0.1, x, w), gated=gated)
    assert rms(x @ w - with_ir_drop(x, w, ratio)) / rms(x @ w - true) == pytest.approx(factor, rel=0.1)
