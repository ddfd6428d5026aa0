"""Faults in PEs and memories: kernels against the reference, and both against an array that is clocked."""

import pickle
import re

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import hwsim
from hwsim.arith.random import hashed, rare_events
from hwsim.errors import OperandError, SpecError
from hwsim.formats import BlockFormat, IntegerFormat, QTensor
from hwsim.spec.fault_sites import holder_of, rows_with, sites_of
from hwsim.spec.faults import Site
from tests.support.clocked_array import clocked_matmul

pytestmark = pytest.mark.filterwarnings("ignore::hwsim.HwsimWarning")
KINDS = ("stuck_0", "stuck_1", "flip")
RNG = np.random.default_rng(0)
A, B = RNG.integers(-128, 128, (9, 20)), RNG.integers(-128, 128, (20, 11))


def faulty(*faults, preset="int8", **settings):
    changes = {key.replace("__", "."): value for key, value in settings.items()}
    return hwsim.accelerator(preset, {"faults": list(faults)} | changes)


@given(st.data(), st.sampled_from(["ws", "os", "is"]), st.integers(0, 2**32))
@settings(max_examples=150)
def test_faults_act_as_in_an_array_that_is_clocked(data, dataflow, seed):
    rng = np.random.default_rng(seed)
    rows, cols, (m, k, n), bits = *rng.integers(1, 5, 2).tolist(), rng.integers(1, 8, 3), int(rng.choice([16, 18, 32]))
    a, b, c = rng.integers(-128, 128, (m, k)), rng.integers(-128, 128, (k, n)), rng.integers(-30000, 30000, (m, n))
    sound = hwsim.accelerator(
        "int8", {"array": {"rows": rows, "cols": cols, "dataflow": dataflow}, "accumulator.bits": bits}
    )
    faults = []
    for _ in range(data.draw(st.integers(1, 5))):
        site, kind = (
            data.draw(st.sampled_from(["input", "weight", "product", "sum"])),
            data.draw(st.sampled_from(KINDS)),
        )
        bit = holder_of(sound.spec, Site(site)).bits - 1 - int(rng.integers(8))
        faults.append({"site": site, "kind": kind, "bit": bit, "pe": rng.integers([rows, cols]).tolist()})
        faults[-1] |= {"cycle": int(rng.integers(sound.matmul(a, b).cycles))} if kind == "flip" else {}
    expected, chip = (
        clocked_matmul(a, b, c, dataflow, rows, cols, faults, bits),
        hwsim.accelerator(sound, {"faults": faults}),
    )
    for kernels in ("vector", "reference"):
        assert np.array_equal(chip.using(kernels).matmul(a, b, c).values, expected)


def xor_pe(acc, a, b):
    return acc * 3 + a * b + (a ^ b)


FP8 = {"inputs.format": "fp8_e4m3", "weights.format": "fp8_e5m2"}
DATAPATHS = {
    "plain": ("int8", {}),
    "narrow": ("int8", {"accumulator.bits": 15, "weights.format": "int8_narrow"}),
    "wrapping": ("int8", {"accumulator": {"bits": 14, "overflow": "wrap"}, "inputs.format": "uint4"}),
    "subtracting": ("int8", {"zero_points": "subtract", "weights.symmetric": False, "bias.position": "last"}),
    "asymmetric": ("int8", {"weights.symmetric": False, "bias.position": "output"}),
    "staged": ("int8", {"product": {"drop_bits": 2, "bits": 13}, "tree.size": 2, "partial.bits": 14}),
    "wide": ("int8", {"inputs.format": "int24", "weights.format": "int24", "accumulator.bits": 64}),
    "table": ("int8", {"product.multiplier": "mitchell"}),
    "posits": ("int8", {"inputs.format": "fp4_e2m1", "weights.format": "fp6_e2m3"}),
    "fp16": ("fp16", {}),
    "float partials": ("fp16", FP8 | {"product.format": "bf16", "partial": {"format": "fp16", "terms": 2}}),
    "stochastic": ("fp16", {"accumulator.rounding": "stochastic"}),
    "fused": ("h100-fp8", {"tree.size": 2}),
    "blocks": ("mxfp8", {"inputs.granularity": 2, "weights.granularity": 2}),
    "fixed point": ("int8", FP8 | {"product.format": "bf16", "accumulator": {"bits": 40, "fraction_bits": 4}}),
    "own": ("int8", {"pe.model": xor_pe, "bias.position": "last"}),
    "own float": ("fp16", {"pe.model": xor_pe, "product.format": None}),
}


def operand(rng, port, shape, axis, has_zero_point):
    fmt = port.number_format
    if isinstance(fmt, BlockFormat):
        return hwsim.quantize(rng.normal(size=shape) * 2.0 ** rng.integers(-3, 3, shape), fmt, axis=axis, granularity=2)
    if not isinstance(fmt, IntegerFormat):
        return QTensor(fmt.encode(rng.normal(size=shape) * 4), fmt)
    zero = int(rng.integers(fmt.low, fmt.high + 1)) * has_zero_point
    return QTensor.from_storage(fmt.to_storage(fmt.encode(rng.integers(fmt.low, fmt.high + 1, shape))), fmt, 1.0, zero)


def random_fault(data, rng, spec, cycles):
    site = data.draw(st.sampled_from([*sites_of(spec), Site.WEIGHT_MEMORY, Site.ACTIVATION_MEMORY]))
    fault = {"site": site, "kind": data.draw(st.sampled_from(KINDS))}
    is_rate = site.is_memory or (fault["kind"] == "flip" and (cycles is None or rng.random() < 0.4))
    if not is_rate or rng.random() < 0.5:
        fault["bit"] = int(rng.integers(holder_of(spec, site).bits))
    if not site.is_memory:
        pe = [int(rng.choice(rows_with(spec, site))), int(rng.integers(spec.array.cols))]
        is_timed = fault["kind"] == "flip" and not is_rate
        fault["pe"] = pe if is_timed else [None if rng.random() < 0.2 else x for x in pe]
        fault |= {"cycle": int(rng.integers(cycles))} if is_timed else {}
    return fault | ({"rate": 0.1 if "bit" in fault else 0.01} if is_rate else {})


@pytest.mark.parametrize("name", DATAPATHS)
@given(data=st.data(), seed=st.integers(0, 2**32))
@settings(max_examples=25)
def test_kernels_equal_the_reference(name, data, seed):
    rng, (preset, changes) = np.random.default_rng(seed), DATAPATHS[name]
    array = {
        "rows": int(rng.choice([2, 4])),
        "cols": int(rng.integers(2, 4)),
        "dataflow": rng.choice(["ws", "os", "is"]),
    }
    array["timing"] = rng.choice(["systolic", "overlapped", "broadcast", "unmodelled"])
    protection = {"dead_columns": [0] * int(rng.random() < 0.2), "word": int(rng.integers(1, 4))}
    protection |= {"bypass": [[1, 1]] * int(array["dataflow"] == "ws" and rng.random() < 0.3)}
    protection |= {f"{x}_memory": rng.choice([None, "parity", "secded"]) for x in ("weight", "activation")}
    sound = hwsim.accelerator(preset).spec.updated(changes).updated({"array": array, "protection": protection})
    groups, is_convolution = int(rng.integers(1, 3)), rng.random() < 0.5
    m, k, n = rng.integers(1, 7, 3).tolist()
    shapes = (
        ((2, 2 * groups, 3, 2), (n * groups, 2, 2, 1))
        if is_convolution
        else ((groups, m, k), (groups, k, n)[groups == 1 :])
    )
    a = operand(rng, sound.inputs, shapes[0], 1 if is_convolution else -1, sound.is_integer)
    b = operand(
        rng, sound.weights, shapes[1], 1 if is_convolution else -2, sound.is_integer and not sound.weights.symmetric
    )
    extra = {"bias": 76} if sound.is_integer else {"c": 1.0}

    def run(spec, kernels):
        chip = hwsim.Accelerator(spec, kernels)
        return chip.conv2d(a, b, padding=1, groups=groups, **extra) if is_convolution else chip.matmul(a, b, **extra)

    cycles = run(sound, "vector").cycles
    spec = sound.updated({"faults": [random_fault(data, rng, sound, cycles) for _ in range(rng.integers(1, 4))]})
    try:
        expected = run(spec, "reference")
    except OperandError as error:  # A fault has made a NaN, which a fixed-point register refuses.
        assume("NaN" not in str(error))
        raise
    found = run(spec, "portable" if seed % 8 == 0 and name == "plain" else "vector")
    assert np.array_equal(found.codes, expected.codes)
    assert np.array_equal(*np.broadcast_arrays(found.output_bias, expected.output_bias))


@pytest.mark.parametrize("site", ["input", "weight", "product", "sum"])
@pytest.mark.parametrize("kind", ["stuck_0", "stuck_1"])
def test_a_layer_of_many_tiles_equals_the_general_kernel(site, kind):
    x, w = RNG.integers(-128, 128, (2, 35, 19, 18)), RNG.integers(-128, 128, (300, 35, 3, 3))
    for bit in (2, holder_of(hwsim.accelerator().spec, Site(site)).bits - 1):
        fault = {"site": site, "kind": kind, "bit": bit, "pe": [5, 3]}
        quick, general = (
            faulty(fault, **more).conv2d(x, w, stride=2, padding=1) for more in ({}, {"product__bits": 16})
        )
        assert np.array_equal(quick.values, general.values)


def test_a_stuck_accumulator_bit_acts_on_every_write_of_its_pe():
    fault = {"site": "accumulator", "pe": [3, 2], "bit": 13, "kind": "stuck_1"}
    expected = A @ B
    for m, n in ((3, 2), (3, 6), (3, 10), (7, 2), (7, 6), (7, 10)):
        expected[m, n] = 1 << 13
        for product in A[m] * B[:, n]:
            expected[m, n] = expected[m, n] + product | 1 << 13
    assert np.array_equal(faulty(fault, array={"dataflow": "os", "rows": 4, "cols": 4}).matmul(A, B).values, expected)


@pytest.mark.parametrize("kernels", ["vector", "reference"])
def test_zero_points_are_folded_with_the_clean_weights(kernels):
    a = QTensor.from_storage(A.astype(np.int8), hwsim.get_format("int8"), 1.0, -100)
    chip = faulty({"site": "weight_memory", "kind": "stuck_1", "bit": 5}).using(kernels)
    assert np.array_equal(chip.matmul(a, B).values, A @ (B | 32) + 100 * B.sum(0))


def weights_read(b, *faults, **settings):
    return faulty(*faults, **settings).matmul(np.eye(len(b), dtype=int), b).values


def test_each_bit_flips_at_its_own_rate_and_the_seed_chooses_where():
    zeros, rates = np.zeros((300, 400), int), [0, 0.001, 0.01, 0.1, 0.5, 1, 0, 0.3]
    fault = {"site": "weight_memory", "kind": "flip", "rate": rates}
    read = weights_read(zeros, fault)
    for bit, rate in enumerate(rates):
        assert abs((read >> bit & 1).mean() - rate) <= 4 * np.sqrt(rate * (1 - rate) / zeros.size)
    assert np.array_equal(read, weights_read(zeros, fault))
    assert not np.array_equal(read, weights_read(zeros, fault, seed=1))


def test_rare_events_are_as_many_as_binomial_trials_give():
    streams, trials = rare_events(hashed(1, (20_000,)), 1000, 0.003)
    counts = np.bincount(streams, minlength=20_000)
    assert abs(counts.mean() - 3) < 0.05
    assert abs(counts.var() - 2.991) < 0.13
    assert abs(trials.mean() - 499.5) < 5
    assert len({*zip(streams, trials, strict=True)}) == len(streams)


@pytest.mark.parametrize("site", ["activation_memory", "input", "product", "sum"])
def test_batching_changes_no_draw(site):
    chip = faulty({"site": site, "kind": "flip", "rate": 0.003})
    whole = chip.matmul(A, B).values
    assert (whole != A @ B).any()
    assert np.array_equal(whole, np.vstack([chip.matmul(A[i : i + 3], B, first_sample=i).values for i in (0, 3, 6)]))


def flips(*places):
    return [{"site": "weight_memory", "kind": "flip", "address": address, "bit": bit} for address, bit in places]


def test_check_bits_correct_one_error_and_zero_a_word_that_they_cannot_correct():
    b, secded = np.arange(1, 9).reshape(1, 8), {"protection": {"weight_memory": "secded", "word": 4}}
    for place in np.ndindex(8, 8):
        assert np.array_equal(weights_read(b, *flips(place), **secded), b)
    assert weights_read(b, *flips((4, 0), (6, 7)), **secded).tolist() == [[1, 2, 3, 4, 0, 0, 0, 0]]
    parity = {"protection": {"weight_memory": "parity", "top_bits": 2}}
    read = weights_read(b, *flips((0, 7), (1, 0), (2, 6), (2, 7)), **parity)
    assert read.tolist() == [[0, 3, 3 - 64, 4, 5, 6, 7, 8]]


@pytest.mark.parametrize(("word", "top_bits", "check_bits"), [(1, None, 5), (4, None, 7), (8, None, 8), (1, 1, 3)])
def test_secded_takes_the_textbook_number_of_bits(word, top_bits, check_bits):
    spec = hwsim.accelerator(
        "int8", {"protection": {"weight_memory": "secded", "word": word, "top_bits": top_bits}}
    ).spec
    assert spec.protection.check_bits(Site.WEIGHT_MEMORY, 8) == check_bits


def test_a_bypassed_pe_loses_its_weights_and_a_dead_column_costs_only_cycles():
    fault, array = {"site": "sum", "kind": "stuck_1", "bit": 20, "pe": [1, 2]}, {"rows": 4, "cols": 4}
    pruned = B.copy()
    pruned[1::4, 2::4] = 0
    assert np.array_equal(faulty(fault, array=array, protection__bypass=[[1, 2]]).matmul(A, B).values, A @ pruned)
    remapped = faulty(fault, array=array, protection__dead_columns=[2]).matmul(A, B)
    assert np.array_equal(remapped.values, A @ B)
    assert remapped.cycles == faulty(array={"rows": 4, "cols": 3}).matmul(A, B).cycles


def test_faults_survive_a_file_a_pickle_and_the_command_line(tmp_path):
    typed = "[{site: Sum, kind: stuck-1, pe: [null, 2], bit: 9}, {site: weight_memory, kind: flip, rate: 1e-2}]"
    chip = hwsim.accelerator("int8", {"faults": typed, "protection.bypass": "[[0, 1]]", "layers.fc.faults": typed})
    chip.save(tmp_path / "chip.yaml")
    for again in (hwsim.accelerator(tmp_path / "chip.yaml"), pickle.loads(pickle.dumps(chip))):
        assert again.spec == chip.spec
        assert np.array_equal(again.matmul(A, B).values, chip.matmul(A, B).values)


STUCK = {"site": "sum", "kind": "stuck_0", "pe": [0, 0], "bit": 0}
FLIP = {"site": "weight_memory", "kind": "flip"}


@pytest.mark.parametrize(
    ("fault", "settings", "message"),
    [
        (STUCK | {"pe": [16, 0]}, {}, "fault 1: the array has rows 0 to 15, so there is no PE in row 16"),
        (STUCK | {"pe": [0, -1]}, {}, "fault 1: pe: must be from 0"),
        (STUCK | {"pe": 3}, {}, "a PE is [row, column], not 3"),
        (STUCK | {"bit": 32}, {}, "the sum register has bits 0 to 31, so there is no bit 32"),
        (STUCK | {"bits": 3}, {}, "unknown key 'bits'; did you mean 'bit'?"),
        (STUCK | {"site": "sums"}, {}, "did you mean 'sum'?"),
        (STUCK | {"site": "net", "net": "x"}, {}, "only a PE in Verilog has nets"),
        (STUCK | {"site": "product"}, {"preset": "h100-fp8"}, "this datapath has no product register"),
        (STUCK, {"tree__size": 4}, "the sum register is only in row 3, 7, 11, 15"),
        (STUCK, {"preset": "pcm"}, "an analog one has cells.stuck_low"),
        (STUCK | {"kind": "flip"}, {}, "a flip needs a rate, or else its cycle"),
        (FLIP | {"rate": 1.5}, {}, "fault 1: rate: must be from 0 to 1, not 1.5"),
        (FLIP | {"rate": float("nan")}, {}, "fault 1: rate: must be"),
        (FLIP | {"rate": [0.1, 0.2]}, {}, "has 8 bits, so it takes one rate or 8, not 2"),
        (FLIP | {"rate": 0.1, "pe": [0, 0]}, {}, "a fault in weight_memory has no pe"),
        ({"kind": "flip"}, {}, "it needs a site: weight_memory,"),
        (STUCK, {"protection__bypass": [[0, 99]]}, "no PE in column 99"),
        (STUCK, {"protection__word": 4}, "protection.word does nothing until"),
    ],
)
def test_a_fault_that_cannot_be_gets_one_line(fault, settings, message):
    with pytest.raises(SpecError, match=re.escape(message)) as error:
        faulty(fault, **settings)
    assert "\n" not in str(error.value)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (STUCK | {"kind": "flip", "cycle": 110}, "takes 110 cycles, so there is no cycle 110"),
        (FLIP | {"address": 220}, "holds 220 values here, so there is no address 220"),
    ],
)
def test_a_fault_outside_the_product_is_refused(fault, message):
    with pytest.raises(OperandError, match=message):
        faulty(fault).matmul(A, B)
