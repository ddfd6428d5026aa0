"""The Accelerator as its users meet it."""

import multiprocessing
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import hwsim

CHIP = hwsim.accelerator("int8")
RNG = np.random.default_rng(0)
A, B = RNG.integers(-128, 128, (300, 400)), RNG.integers(-128, 128, (400, 200))


@pytest.mark.parametrize(
    "convert",
    [
        torch.tensor,
        lambda x: torch.tensor(x).bfloat16(),
        lambda x: torch.tensor(x).float().requires_grad_(),
        np.asfortranarray,
        lambda x: x.astype(">i2"),
        np.ndarray.tolist,
    ],
)
def test_operands_come_in_many_forms(convert):
    np.testing.assert_array_equal(CHIP.matmul(convert(A), convert(B)).values, A @ B)


def test_scales_are_left_out_of_values_and_applied_by_dequantize():
    a = hwsim.quantize(RNG.normal(1, 1, (2, 5, 40)), "int8", granularity="token", symmetric=False)
    b = hwsim.quantize(RNG.normal(size=(40, 3)), "int4", axis=0, granularity="channel")
    result = CHIP.matmul(a, b)
    np.testing.assert_array_equal(result.values, (a.values - a.zero_point) @ b.values)
    np.testing.assert_allclose(result.dequantize(), a.dequantize() @ b.dequantize(), rtol=1e-12, atol=1e-12)
    np.testing.assert_allclose(
        CHIP.requantize(result, 0.01).dequantize(), result.dequantize(), atol=50.01 * result.scale.max()
    )


def test_a_convolution_takes_a_start_and_a_scale_for_each_filter():
    result = CHIP.conv2d(np.ones((1, 1, 2, 2)), np.ones((2, 1, 1, 1)), [9, 19])
    assert CHIP.requantize(result, [1, 0.5], zero_point=3).values[0, :, 0, 1].tolist() == [13, 13]


def test_a_result_does_not_change_with_its_operands():
    a, b = A.astype(np.int8), B.astype(np.int8)
    narrow = hwsim.accelerator("int8", {"accumulator.bits": 17})
    result = narrow.matmul(a, b)
    a[:] = b[:] = 0
    assert result.overflow_map().sum() == result.overflows > 0
    sent = pickle.loads(pickle.dumps(result))
    assert sent.overflow_map().sum() == sent.overflows["accumulator"] == result.overflows
    assert sent.proven_bits == result.proven_bits


def test_requantize_counts_what_it_lost():
    chip = hwsim.accelerator("nvdla")
    out = chip.requantize(chip.matmul([[0], [0]], [1], [2**32, 200]), [2**-28, 1])
    assert (out.values.tolist(), out.overflows["readout"], out.clipped) == ([8, 127], 1, 1)
    with pytest.warns(hwsim.HwsimWarning, match="shared_shift: its multiplier is 0"):
        chip.requantize(chip.matmul([1], [[1, 1]]), [2**-28, 1])
    with pytest.warns(hwsim.HwsimWarning, match="multiplier is 0"):
        hwsim.accelerator("int8", {"requantize.shift": 4}).requantize(CHIP.matmul([1], [1]), 0.01)


@pytest.mark.parametrize("fmt", ["int16", "fp16"])
def test_the_readout_is_that_of_the_chip_that_requantizes(fmt):
    narrow = hwsim.accelerator("int8", {"requantize.readout_bits": 4})
    out = narrow.requantize(CHIP.matmul([100], [1]), 1, format=fmt)
    assert (out.dequantize(), out.overflows) == (7, 1)
    assert CHIP.requantize(narrow.matmul([100], [1]), 1, format=fmt).dequantize() == 100


@pytest.mark.parametrize("fmt", ["int8", "fp16"])
def test_a_waiting_bias_is_not_read_in_other_units(fmt):
    late = hwsim.accelerator("int8", {"bias.position": "output"})
    result = late.matmul(hwsim.QTensor([10, 20], "int8", zero_point=5), [8, 8])
    assert late.requantize(result, 1, format="int16").values == result.dequantize() == 160
    with pytest.raises(hwsim.HwsimError, match="another readout_shift"):
        hwsim.accelerator(late, {"requantize.readout_shift": 4}).requantize(result, 1, format=fmt)


def test_stochastic_rounding_is_fair_seeded_and_blind_to_batching():
    chip = hwsim.accelerator("int8", {"requantize.rounding": "stochastic"})

    def rounded(on, rows, first=0):
        return on.requantize(on.matmul(np.ones((rows, 1)), np.ones((1, 500))), 0.25, first_sample=first).values

    whole = rounded(chip, 200)
    assert whole.mean() == pytest.approx(0.25, abs=0.005)
    np.testing.assert_array_equal(rounded(chip, 50, first=150), whole[150:])
    assert (rounded(hwsim.accelerator(chip, {"seed": 1}), 200) != whole).any()


def test_the_error_mode_says_where():
    chip = hwsim.accelerator("int8", {"accumulator.bits": 8, "accumulator.overflow": "error"})
    assert chip.matmul([[1], [2]], [[1, 63]]).values.tolist() == [[1, 63], [2, 126]]
    with pytest.raises(hwsim.HwsimError, match=r"8-bit accumulator.*output\[1, 1\].*needs 9 bits"):
        chip.matmul([[1], [2]], [[1, 64]])


def test_values_refuse_to_be_inexact():
    chip = hwsim.accelerator("int8", {"inputs.format": "fixed32_1", "weights.format": "int32", "accumulator.bits": 64})
    result = chip.matmul([(2**31 - 1) / 2], [2**31 - 1])
    assert result.codes == (2**31 - 1) ** 2
    with pytest.raises(hwsim.HwsimError, match="no exact float64"):
        _ = result.values


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: CHIP.matmul(A, A), r"cannot multiply a of shape \(300, 400\) by b of shape \(300, 400\)"),
        (lambda: CHIP.matmul(1, B), "single number"),
        (lambda: CHIP.matmul([[1], [1, 2]], B), "not an array of numbers"),
        (lambda: CHIP.matmul(["1"], [1]), "must hold real numbers"),
        (lambda: CHIP.matmul(A, B, np.zeros(7)), r"c has shape \(7,\)"),
        (lambda: CHIP.matmul([1], [1], 2**31), "not a value of the 32-bit accumulator"),
        (lambda: CHIP.matmul(hwsim.quantize(A, "int9"), B), "a is int9, but inputs.format is int8"),
        (
            lambda: CHIP.matmul(A, hwsim.quantize(B, "int8", granularity="channel")),
            "scales of b change along.*axis=-2",
        ),
        (lambda: CHIP.matmul(hwsim.quantize(A, "int8", granularity=32), B), "scales of a change along"),
        (
            lambda: hwsim.accelerator("nvdla").matmul(hwsim.QTensor([1], "int8", 1, 3), [1]),
            "zero_points: unsupported",
        ),
        (
            lambda: CHIP.conv2d(np.ones((1, 2, 3, 3)), np.ones((1, 1, 3, 3))),
            r"images of shape \(N, 1, H, W\)",
        ),
        (lambda: CHIP.conv2d(np.ones((1, 1, 2, 2)), np.ones((1, 1, 3, 3))), "3×3 window does not fit"),
        (lambda: CHIP.conv2d(np.ones((1, 1, 2, 2)), np.ones((1, 1, 1, 1)), stride=0), "stride must be"),
        (
            lambda: CHIP.conv2d(np.ones((1, 2, 2, 2)), np.ones((3, 1, 1, 1)), groups=2),
            "3 filters cannot form 2 groups",
        ),
        (lambda: CHIP.requantize(CHIP.matmul([1], [1]), np.inf), "must be finite"),
        (lambda: CHIP.requantize(CHIP.matmul([1], [1]), 1e30), "too large for requantize.multiplier_bits"),
        (lambda: CHIP.using("vectr"), "did you mean 'vector'"),
        (lambda: hwsim.set_threads(0), "threads must be from 1"),
    ],
)
def test_bad_calls(call, message):
    with pytest.raises(hwsim.HwsimError, match=message):
        call()


def checksum(_=None):
    return int(CHIP.matmul(A, B).values.sum())


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_threads_and_forked_workers_may_call_at_once(use_threads):
    use_threads(2)
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(checksum, range(16))) == {(A @ B).sum()}
    with multiprocessing.get_context("fork").Pool(1) as workers:
        assert workers.apply_async(checksum).get(60) == (A @ B).sum()
