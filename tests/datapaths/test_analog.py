"""The analog array: equal to the digital one when ideal, and to the reference with every effect."""

import pickle

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import hwsim
from hwsim.arith.tile import instruction_sets
from hwsim.errors import HwsimWarning, SpecError
from tests.support.strategies import operand, unchecked_chip

ANALOG = {"array.compute": "analog"}
CELL_EFFECTS = {
    "cells.programming_error": 1,
    "cells.mismatch": 0.05,
    "cells.stuck_low": 0.1,
    "cells.stuck_high": 0.1,
    "cells.drift": 1,
    "cells.flicker_noise": 1,
}
COLUMN_EFFECTS = {"columns.gain_spread": 0.1, "columns.offset_spread": 30, "columns.inl_spread": 2}
READ_EFFECTS = {"reads.noise": 20, "reads.adc_noise": 0.7, "reads.cell_noise": 0.02, "macro.wire_resistance": 40}
EFFECTS = CELL_EFFECTS | COLUMN_EFFECTS | READ_EFFECTS


def chip_or_skip(overrides, kernels="vector"):
    try:
        return unchecked_chip("int8", overrides, kernels)
    except SpecError:
        assume(False)


@st.composite
def macros(draw, formats="int8 uint8 int4 uint3 int5_narrow int2 uint1 binary ternary fp4_e2m1 int12 uint16"):
    def pick(*options):
        return draw(st.sampled_from(options))

    active, mapping = pick(1, 2, 3, 8, 13), pick("differential", "offset", "twos_complement", "xnor")
    return ANALOG | {
        "inputs.format": pick(*formats.split()),
        "weights.format": pick(*formats.split()),
        "weights.symmetric": False,
        "zero_points": pick("fold", "subtract"),
        "array.rows": active * pick(1, 2, 3),
        "array.cols": pick(17, 20, 64),
        "macro.active_rows": active,
        "macro.count": pick(None, 1, 3),
        "macro.mapping": mapping,
        "macro.cell_bits": None if mapping == "xnor" else pick(None, 1, 2, 3),
        "macro.dac_bits": pick(None, None, 1, 2, 5),
        "macro.signed_inputs": pick("bipolar", "twos_complement"),
        "accumulator.bits": pick(8, 14, 32, 64),
        "accumulator.overflow": pick("saturate", "wrap"),
        "bias.position": pick("first", "last", "output"),
        "convolution.channel_block": pick(None, 2),
    }


def tensor(rng, port, shape, k_axes):
    fmt = port.number_format
    if isinstance(fmt, hwsim.IntegerFormat):
        return operand(rng, fmt, shape, tuple(axis - len(shape) for axis in k_axes))
    return hwsim.QTensor(rng.integers(0, 1 << fmt.bits, shape), fmt)


def products(chip, seed, rows=11, cols=37, depth=29):
    """A matrix product, a batched one and a grouped convolution, as calls that take an accelerator."""
    rng, spec = np.random.default_rng(seed), chip.spec
    a, b = tensor(rng, spec.inputs, (rows, depth), (1,)), tensor(rng, spec.weights, (depth, cols), (0,))
    x, y = tensor(rng, spec.inputs, (2, 1, 5), (2,)), tensor(rng, spec.weights, (2, 5, 1), (1,))
    images, filters = (
        tensor(rng, spec.inputs, (1, 6, 2, 2), (1, 2, 3)),
        tensor(rng, spec.weights, (2, 3, 2, 1), (1, 2, 3)),
    )
    c = rng.integers(-100, 100, cols) * 2.0**-spec.fraction_bits.accumulator
    return [
        lambda on: on.matmul(a, b, c),
        lambda on: on.matmul(x, y),
        lambda on: on.conv2d(images, filters, padding=(1, 0), stride=2, groups=2),
    ]


def same(x, y):
    return (x.registers.tolist(), x.overflows.by_stage, x.observed_bits) == (
        y.registers.tolist(),
        y.overflows.by_stage,
        y.observed_bits,
    )


@settings(max_examples=200)
@given(macros(), st.sampled_from(["ideal", 22, "calibrated"]), st.integers(0, 99))
def test_without_effects_it_equals_the_digital_array(macro, adc, seed):
    """A group of active rows is that array's adder tree."""
    chip = chip_or_skip(macro | ({"adc.bits": 22, "adc.range": adc} if adc == "calibrated" else {"adc.bits": adc}))
    spans = map(chip.spec.slicing.sum_range, chip.spec.slicing.weights.digits)
    assume(adc == "ideal" or all(max(-low, high) < 2**21 for low, high in spans))
    digital = hwsim.accelerator(chip, {"array.compute": "digital", "tree.size": macro["macro.active_rows"]})
    for product in products(chip, seed):
        result, expected = product(chip), product(digital)
        assert same(result, expected)
        assert np.array_equal(result.dequantize(), expected.dequantize())
        assert (result.conversions.clipped, result.conversions.snr_db) == (0, None)


@st.composite
def imperfect_macros(draw):
    macro = draw(macros("int8 uint4 int3 binary")) | {
        "macro.count": 3,
        "array.cols": 17,
        "seed": draw(st.integers(0, 9)),
    }
    macro |= {key: amount for key, amount in EFFECTS.items() if draw(st.booleans())}
    macro |= {
        "cells.model": "pcm",
        "cells.time": 1e4,
        "cells.drift": macro.get("cells.drift", 0),
        "cells.g_min": 1,
        "cells.compensate_drift": draw(st.booleans()),
    }
    rng = np.random.default_rng(macro["seed"])
    tables = rng.dirichlet(np.ones(5), draw(st.sampled_from([(9,), (17, 9), (3, 17, 9)])))
    adcs = [
        {"adc.bits": 6},
        {"adc.bits": 1},
        {"adc.bits": 4, "adc.range": "calibrated"},
        {"adc.levels": 11, "adc.low": -60, "adc.high": 60, "adc.measured": [[-50, -9], [0, 70]]},
        {"adc.thresholds": [-300, -20.5, 0, 7, 900], "columns.bow": rng.normal(0, 9, 17)},
        {"adc.levels": 5, "adc.table": tables, "adc.table_sums": np.arange(-80, 81, 20)},
        {
            "adc.bits": "ideal",
            "reads.adc_noise": 0,
            "columns.inl_spread": 0,
            "columns.gain": rng.normal(1, 0.1, (3, 17)),
        },
    ]
    return macro | draw(st.sampled_from(adcs))


@pytest.mark.filterwarnings("ignore:this product reaches")
@settings(max_examples=40)
@given(imperfect_macros(), st.integers(0, 99))
def test_kernels_equal_the_reference(macro, seed):
    chip = chip_or_skip(macro)
    digits = np.prod(chip.spec.slicing.counts)
    assume(digits <= 12)
    if chip.spec.adc.range == "calibrated":  # Its ranges are found on the kernels, for the sake of time.
        chip = hwsim.accelerator(products(chip, seed)[0](chip).spec)
    for product in products(chip, seed, 2, 3, 2 * macro["macro.active_rows"] + 1):
        expected = product(chip.using("reference"))
        codes = expected.conversions.codes()
        for isa in {instruction_sets()[0], "portable"}:
            result = product(chip.using(isa))
            assert same(result, expected)
            assert np.array_equal(result.conversions.codes(), codes)
            assert repr(result.conversions) == repr(expected.conversions)


def operands(rows=70, depth=300, cols=45):
    rng = np.random.default_rng(0)
    return rng.integers(-128, 128, (rows, depth)), rng.integers(-128, 128, (depth, cols))


def noisy(**changes):
    geometry = {"array.rows": 64, "array.cols": 24, "macro.cell_bits": 4, "macro.dac_bits": 4, "adc.bits": 12}
    return unchecked_chip("int8", ANALOG | geometry | {"cells.model": "pcm", "cells.time": 100} | changes)


def test_draws_do_not_depend_on_threads_batches_tiles_or_instruction_sets(use_threads):
    chip, (a, b) = noisy(**EFFECTS), operands(200, 300, 90)
    use_threads(1)
    whole = chip.matmul(a, b).values
    use_threads(3)
    for isa in {instruction_sets()[0], "portable"}:
        pieces = [chip.using(isa).matmul(a[i:j], b, first_sample=i).values for i, j in ((0, 1), (1, 6), (6, 200))]
        assert np.array_equal(np.concatenate(pieces), whole)
    stacked = chip.matmul(a[:6, None], np.stack([b] * 6)).values
    assert np.array_equal(stacked[3:], chip.matmul(a[3:6, None], np.stack([b] * 3), first_sample=3).values)
    assert (chip.matmul(a[:1], b, first_sample=1).values != whole[0]).mean() > 0.9


def test_noise_is_opt_in_and_the_two_seeds_pick_chip_and_reads():
    a, b = operands()

    def run(**changes):
        return noisy(**changes).matmul(a, b).values.tolist()

    assert run() == run(seed=1, read_seed=1) == run(**EFFECTS, **{"macro.effects": False})
    for key, amount in EFFECTS.items():
        own = run(**{key: amount})
        assert own != run(), key
        assert (own != run(**{key: amount}, seed=1)) == (key != "macro.wire_resistance"), key
        assert (own != run(**{key: amount}, read_seed=1)) == (key.startswith("reads") or "flicker" in key), key


def test_each_effect_has_its_own_stream():
    """What one effect adds is the same whether or not another is on, and is unrelated to what that adds."""
    a, b = operands(40, 64, 200)
    effects = {"cells.mismatch": 0.01, "cells.programming_error": 0.3, "columns.gain_spread": 0.01}
    effects |= {"columns.offset_spread": 9, "reads.noise": 9, "cells.flicker_noise": 0.3}

    def run(*keys):
        return noisy(**{"adc.bits": "ideal"} | {key: effects[key] for key in keys}).matmul(a, b).values.ravel()

    alone = np.array([run(key) - run() for key in effects])
    beside = np.array([run(*effects) - run(*effects.keys() - {key}) for key in effects])
    assert np.abs(np.corrcoef(alone) - np.eye(len(effects))).max() < 0.1
    assert min(np.corrcoef(x, y)[0, 1] for x, y in zip(alone, beside, strict=True)) > 0.95


def test_a_columns_error_reaches_the_outputs_that_it_holds():
    a, b = operands(5, 150, 30)
    offsets = np.zeros((4, 24))
    offsets[2, 7] = 3
    chip = noisy(**{"macro.count": 4, "columns.offset": offsets, "adc.bits": "ideal", "macro.dac_bits": None})
    site = chip.placement(150, 30)
    assert [x[70, 15, 1] for x in site] == [4, 0, 6, 7]
    hit = ((site.macro == 2) & (site.column == 7) & (site.row == 0)).sum(0) @ [1, 16]
    assert np.flatnonzero(hit).tolist() == [3, 27]
    assert np.array_equal(chip.matmul(a, b).values - a @ b, np.tile(3 * hit, (5, 1)))


def test_maps_of_faults_and_conductances():
    faults, measured = np.zeros((64, 48)), np.full((64, 48), np.nan)
    faults[1, 4], faults[2, 1], measured[3, 0] = -1, 1, 5
    chip = noisy(
        **{"cells.faults": faults, "cells.conductances": measured, "adc.bits": "ideal", "macro.dac_bits": None}
    )
    b = np.full((4, 2), 15)
    assert chip.conductances(b)[:, 0, 0].tolist() == [[25, 0], [25, 0], [25, 25], [5, 0]]
    assert chip.matmul(np.eye(4), b).values.tolist() == [[15, 15], [15, 0], [0, 15], [3, 15]]


def test_adc_codes_can_be_read_and_no_input_is_rescaled():
    chip = hwsim.accelerator("xnor-sram", {"reads.noise": 0})
    a = np.where(np.arange(256) < np.array([128, 130, 131, 140, 161, 162, 0])[:, None], 1, -1)
    result = chip.matmul(a, np.ones((256, 1)))
    assert result.conversions.sums().ravel().tolist() == [0, 4, 6, 24, 66, 68, -256]
    assert result.conversions.codes().ravel().tolist() == [5, 5, 6, 7, 10, 10, 0]
    assert result.values.ravel().tolist() == [0, 0, 12, 24, 60, 60, -60]
    assert (result.conversions.count, result.conversions.clipped, result.cycles) == (7, 2, 7)
    assert pickle.loads(pickle.dumps(result)).conversions.snr_db == result.conversions.snr_db < 5
    pcm, (a, b) = hwsim.accelerator("pcm", {"macro.effects": False}), operands()
    assert not pcm.matmul(np.eye(300)[:1], b).values.any() and pcm.matmul(a + 128, b).conversions.snr_db > 35  # noqa: PT018


def test_thresholds_need_not_be_even():
    chip = noisy(**{"adc.thresholds": "1, 2, 10", "adc.values": [0, 1, 5, 40], "macro.dac_bits": None})
    assert chip.matmul([[0], [1], [2], [9], [10]], [[1]]).values.ravel().tolist() == [0, 1, 5, 5, 40]


def test_a_run_warns_of_sums_that_were_never_measured():
    chip = hwsim.accelerator("xnor-sram", {"adc.measured": [-100, 100]})
    assert chip.matmul(np.ones(100), np.ones(100)).conversions.unmeasured == 0
    with pytest.warns(HwsimWarning, match="never measured"):
        assert chip.matmul(np.ones((3, 102)), np.ones((102, 2))).conversions.unmeasured == 6


def test_drift_compensation_restores_the_gain():
    (a, b), drifting = (
        operands(),
        {"cells.model": "linear", "cells.drift": 0.05, "cells.time": 9999, "adc.bits": "ideal"},
    )
    for is_on, gain in ((False, 10**-0.2), (True, 1)):
        values = noisy(**drifting, **{"cells.compensate_drift": is_on}).matmul(a, b).values
        assert np.polyfit((a @ b).ravel(), values.ravel(), 1)[0] == pytest.approx(gain, 1e-3)


def test_a_lone_cells_reference_drifts_with_it():
    lone = {
        "macro.mapping": "offset",
        "cells.g_min": 5,
        "cells.model": "linear",
        "cells.drift": 0.05,
        "adc.bits": "ideal",
    }
    a, b = operands()
    errors = noisy(**lone, **{"cells.compensate_drift": True}).matmul(a, b).values - a @ b
    assert errors.std() < 1e-3 * (a @ b).std()


def test_a_sign_bit_has_the_whole_range_of_its_cell():
    chip = hwsim.accelerator("pcm", {"macro.mapping": "twos_complement", "macro.effects": False})
    assert chip.conductances([[-1]]).ravel().tolist() == [25, 25]
    in_cells = {
        "macro.mapping": "twos_complement",
        "macro.cell_bits": None,
        "reads.cell_noise": 0.1,
        "adc.bits": "ideal",
    }
    codes = noisy(**in_cells).matmul(np.full((4000, 1), 10), [[0]]).conversions.codes()
    assert codes[:, 0, 0, 0].std(0) == pytest.approx([127, 1], 0.06)


def test_halving_adds_no_bias():
    chip = noisy(
        **{
            "macro.mapping": "xnor",
            "macro.cell_bits": 1,
            "reads.noise": 2,
            "adc.bits": "ideal",
            "weights.format": "int2",
        }
    )
    wide = hwsim.accelerator(chip, {"macro.dac_bits": None})
    assert abs(wide.matmul(np.zeros((400, 1024)), np.zeros((1024, 20))).values.mean()) < 0.5


def test_huge_variation_leaves_conductances_positive_and_results_finite():
    chip, (a, b) = (
        noisy(
            **{"cells.programming_error": 100, "cells.mismatch": 1, "cells.drift": 100, "cells.compensate_drift": True}
        ),
        operands(),
    )
    assert chip.conductances(b).min() == 0
    assert np.isfinite(chip.matmul(a, b).dequantize()).all()


def test_a_device_plugs_in(monkeypatch):
    monkeypatch.setattr("hwsim.spec.analog._registered", {})

    @hwsim.register_device
    class Sagging(hwsim.Device):
        name = "sagging"

        def drift(self, cells, target, programmed, normal):
            return -programmed / 2 if cells.time < 10 else np.nan

    settings = {"cells.model": "sagging", "cells.drift": 1, "adc.bits": "ideal"}
    assert noisy(**settings, **{"cells.time": 1}).matmul([4], [10]).values == 20
    with pytest.raises(SpecError, match=r"sagging.drift\[.*\] = nan"):
        noisy(**settings).matmul([4], [10])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"reads.noise": -1}, "reads.noise: cannot be negative"),
        ({"reads.noise": [1] * 63 + [-2]}, "cannot be negative, and -2"),
        ({"reads.noise": "nan"}, "reads.noise: must be from"),
        ({"cells.time": 9}, "does nothing until cells.drift"),
        ({"cells.mismatch": 3}, "from 0 to 1"),
        ({"cells.g_min": 25}, "below g_max"),
        ({"cells.model": "pmc"}, "did you mean 'pcm'"),
        ({"adc.table": np.full((2, 11), 0.1), "adc.table_sums": [0, 2]}, "sum 0 adds up to 1.1"),
        ({"adc.table": [[-1, 2] + [0] * 9], "adc.table_sums": [0]}, "adc.table: cannot be negative"),
        ({"adc.table": np.full((2, 4), 0.25), "adc.table_sums": [0, 2]}, r"shape \(2, 4\)"),
        ({"columns.gain": [1, 1]}, r"not \(64,\)"),
        ({"columns.gain": [[1], [1, 1]]}, "rows of one length"),
        ({"columns.gain": "missing.npy"}, "cannot read missing.npy"),
        ({"adc.thresholds": [2, 1]}, "ascending"),
        ({"adc.low": 70}, "below adc.high"),
        ({"macro.active_rows": 100}, "does not divide"),
        ({"inputs.format": "fp16"}, "up to 16 bits in fixed point"),
        ({"partial.bits": 12}, "no product or partial register"),
        ({"inputs.format": "int16", "weights.format": "int16", "macro.mapping": "offset"}, "too wide"),
    ],
)
def test_bad_settings(changes, message):
    with pytest.raises(SpecError, match=message):
        hwsim.accelerator("xnor-sram", changes)


def test_analog_keys_do_nothing_on_a_digital_array():
    with pytest.raises(SpecError, match=r"until array\.compute is analog"):
        hwsim.accelerator("int8", {"adc.bits": 4})


def test_arrays_survive_saving_from_any_folder(tmp_path, monkeypatch):
    table = np.random.default_rng(0).dirichlet(np.ones(11), (64, 9))
    chip = hwsim.accelerator(
        "xnor-sram", {"adc.table": table, "adc.table_sums": range(9)[:], "columns.gain": table[:, 0, 0]}
    )
    (tmp_path / "specs").mkdir()
    chip.save(tmp_path / "specs/chip.yaml")
    monkeypatch.chdir(tmp_path)
    assert hwsim.accelerator("specs/chip.yaml") == chip == pickle.loads(pickle.dumps(chip))
    assert sorted(path.suffix for path in (tmp_path / "specs").iterdir()) == [".npy", ".yaml"]
