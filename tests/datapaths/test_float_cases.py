"""Datapaths on real numbers, by hand-worked cases; multipliers; and what a spec refuses."""

from fractions import Fraction

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import hwsim
from hwsim.datapaths.floating import FloatDatapath
from hwsim.errors import SlowPathWarning
from hwsim.verify.trial import same
from tests.support.float_strategies import real_operand
from tests.support.strategies import KERNELS, datapaths, generators, operand, unchecked_chip


def both(name):
    return {"inputs.format": name, "weights.format": name}


@pytest.fixture(params=[KERNELS[0], "reference"])
def chip(request):
    return lambda preset="fp16", overrides=None: hwsim.accelerator(preset, overrides, kernels=request.param)


ULP = 2.0**-10


@pytest.mark.parametrize(
    ("overrides", "a", "b", "c", "expected"),
    [
        ({}, [2048, 1, 1], [1, 1, 1], None, 2048),
        ({"tree.size": 3}, [2048, 1, 1], [1, 1, 1], None, 2050),
        ({"accumulator.rounding": "ceil"}, [2048, 1, 1], [1, 1, 1], None, 2052),
        ({"tree.size": 4, "tree.format": "fp16"}, [2048, 1, 1, 1], [1] * 4, None, 2050),
        (
            {"partial.format": "fp16", "partial.terms": 2, "accumulator.format": "fp32"},
            [2048, 1, 1, 2],
            [1] * 4,
            None,
            2051,
        ),
        ({}, [1 + ULP], [1 - ULP], -1, -(ULP**2)),
        ({"product.format": "fp16"}, [1 + ULP], [1 - ULP], -1, 0.0),
        # A float64 would lose the small term, and take the sum for a tie.
        ({**both("fp32"), "accumulator.format": "fp32"}, [24929], [673], 2.0**-100, 2**24 + 2),
        (
            {**both("bf16"), "accumulator.format": "fp32", "tree.size": 3},
            [2.0**24, 1, 2.0**-70],
            [1] * 3,
            None,
            2**24 + 2,
        ),
        ({}, [ULP], [ULP], None, 2.0**-20),
        ({"accumulator.flush_subnormals": True}, [-ULP], [ULP], -0.0, -0.0),
        ({"accumulator.flush_subnormals": True}, [1], [2.0**-14], 2.0**-20, 2.0**-14),
        ({"accumulator.flush_subnormals": True}, [-0.0], [1], -(2.0**-20), -0.0),
        ({"tree.size": 2}, [-0.0, 0], [1, -1], -0.0, -0.0),
        ({"tree.size": 2}, [1, 1], [1, -1], -0.0, 0.0),
        ({"tree.size": 2, "accumulator.rounding": "floor"}, [1, 1], [1, -1], 0.0, -0.0),
        ({"tree.size": 2, "accumulator.rounding": "floor"}, [0, 0], [1, 1], 0.0, 0.0),
        ({"tree.size": 2, "tree.signed_zero": False}, [-0.0, 0], [1, -1], -0.0, 0.0),
        ({"tree.order": "2 0 1"}, [2048, 1, 1, 1, 1], [1, 1, -2048, 1, 1], None, 3),
        ({"inputs.flush_subnormals": True}, [2.0**-20], [1024], None, 0.0),
        ({"accumulator.rounding": "floor"}, [1, 1], [1, -1], None, -0.0),
        ({}, [256, 1], [256, -65504], None, np.inf),
        ({"accumulator.overflow": "saturate"}, [256, 1], [256, -65504], None, 0.0),
        ({"accumulator.rounding": "toward_zero"}, [256], [256], None, 65504),
        ({"accumulator.format": "fp8_e4m3"}, [31], [15], None, np.nan),
        ({}, [np.inf], [0], None, np.nan),
        ({"accumulator.overflow": "error"}, [np.inf, 1], [1, 1], None, np.inf),
        ({"accumulator.format": "posit8_0"}, [1.25, 100], [1.0625, 0], None, 1.3125),
        ({"accumulator.bits": 8, "accumulator.fraction_bits": 4}, [0.28125, 9, -1], [1, 1, 1], None, 6.9375),
        ({"accumulator.bits": 8, "accumulator.fraction_bits": 4, "accumulator.overflow": "wrap"}, [9], [1], 0.5, -6.5),
        ({"accumulator.format": "exact"}, [65504, 2.0**-24, -65504], [65504, 2.0**-24, 65504], None, 2.0**-48),
        ({"weights.format": "int4"}, [0.5, 3], [-8, 7], None, 17),
    ],
)
def test_one_dot_product(chip, overrides, a, b, c, expected):
    assert same(chip("fp16", overrides).matmul(a, b, c).values, float(expected))


def test_counts(chip):
    assert not np.signbit(chip().matmul([np.inf, np.inf], [1, -1]).values)
    result = chip().matmul([[256, 1], [2.0**-14, 0], [np.nan, 0], [1, 1]], [256 + 0.25, 1])
    assert (result.overflows.by_stage["accumulator"], result.underflows, result.nans) == (1, 0, 1)
    assert result.overflow_map().tolist() == [1, 0, 0, 0]
    assert chip().matmul([2.0**-14], [2.0**-10 + 2.0**-20]).underflows == 1
    with pytest.raises(
        hwsim.HwsimError, match=r"the fp16 accumulator register overflowed 1 times, first in output\[1\]"
    ):
        chip("fp16", {"accumulator.overflow": "error"}).matmul([[1], [256]], [256])


@pytest.mark.parametrize(("name", "bits", "point"), [("fp8_e4m3", 61, 18), ("posit8_2", 122, 48), ("bf16", 547, 266)])
def test_an_exact_accumulator_is_as_wide_as_its_formats_need(chip, name, bits, point):
    exact, fmt = chip("fp16", {**both(name), "accumulator.bits": "exact"}), hwsim.get_format(name)
    assert (exact.spec.accumulator.bits, exact.spec.fraction_bits.accumulator) == (bits, point)
    ends = [fmt.max_value, fmt.least_positive]
    result, total = exact.matmul(ends, [-end for end in ends]), -int(sum(Fraction(end) ** 2 for end in ends) * 2**point)
    assert (result.registers.item(), result.codes.item()) == (total, total % 2**bits)
    if bits > 64:
        with pytest.raises(hwsim.HwsimError, match="has no exact float64"):
            result.values  # noqa: B018


def test_block_scales_come_between_the_blocks_sum_and_the_accumulator(chip):
    a = hwsim.quantize([2.0**24] + [0] * 31 + [0.5] * 3 + [0] * 29 + [1], "mxfp8")
    assert chip("mxfp8").matmul(a, np.ones(65)).values == 2**24 + 4
    x = np.random.default_rng(0).normal(size=(2, 40))
    left, right = hwsim.quantize(x, "nvfp4"), hwsim.quantize(x.T, "nvfp4", axis=0)
    result = chip("mxfp8", {**both("nvfp4"), "accumulator.format": "exact"}).matmul(left, right)
    np.testing.assert_allclose(result.dequantize(), left.dequantize() @ right.dequantize(), rtol=1e-14)
    assert result.scale == left.tensor_scale * right.tensor_scale


def test_scales_by_group_and_in_two_dimensions_are_taken_as_they_come(chip):
    rng = np.random.default_rng(0)
    a, mixed = (
        hwsim.quantize(rng.normal(size=(3, 20)), "fp16"),
        chip("fp16", {"weights.format": "uint4", "accumulator.format": "fp32"}),
    )
    for granularity in (8, (8, 2)):
        b = hwsim.quantize(rng.normal(size=(20, 5)), "uint4", axis=0, granularity=granularity)
        np.testing.assert_allclose(mixed.matmul(a, b).values, a.dequantize() @ b.dequantize(), atol=1e-6)


def test_stochastic_sums_do_not_stall_and_do_not_depend_on_the_batch():
    chip, ones = hwsim.accelerator("fp16", {"accumulator.rounding": "stochastic"}), np.ones((40, 6000))
    sums = chip.matmul(ones, ones[0]).values
    assert sums.mean() == pytest.approx(6000, rel=0.01)
    assert (chip.matmul(ones[:3], ones[0], first_sample=5).values == sums[5:8]).all()
    assert len(set(sums)) > 10


def test_the_output_stage_takes_any_format(chip):
    result = chip().matmul([[3], [1000]], [1.5])
    assert chip().requantize(result, 0.5, format="fp8_e4m3").values.tolist() == [2.25, 448]
    assert chip().requantize(result, 1, 3, "int8").values.tolist() == [7, 127]
    assert chip("int8").requantize(chip("int8").matmul([9], [3]), 0.25, format="fp4_e2m1").clipped == 1


SHORT_FORMATS = st.sampled_from(["fp4_e2m1", "fp8_e4m3", "nf4", "pot4", "binary", "sm6", "posit8_1", "int8"])


@settings(max_examples=80)
@given(SHORT_FORMATS, SHORT_FORMATS, st.integers(8, 64), st.none() | st.integers(-2, 20), st.booleans(), generators)
def test_formats_that_fit_integers_give_what_the_real_datapath_gives(a_name, b_name, bits, point, wraps, rng):
    settings = {"inputs.format": a_name, "weights.format": b_name, "accumulator.bits": bits, "tree.size": 3}
    settings |= {"accumulator.fraction_bits": point, "accumulator.overflow": "wrap" if wraps else "saturate"}
    chip = hwsim.accelerator("int8", settings)
    assume(chip.spec.is_integer)
    a, b = (real_operand(rng, hwsim.get_format(name), (9, 9), 0, False) for name in (a_name, b_name))
    found = chip.matmul(a, b)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(vars(chip.spec), "datapath", FloatDatapath(chip.spec))
        expected = chip.using("reference").matmul(a, b)
    assert (found.codes.tolist(), found.overflows, found.observed_bits) == (
        expected.codes.tolist(),
        expected.overflows,
        expected.observed_bits,
    )
    assert type(expected) is not type(found)
    assert found.observed_bits <= found.proven_bits


@settings(max_examples=100)
@given(datapaths(), st.integers(1, 6), st.integers(2, 6), generators)
def test_table_multipliers_equal_the_reference(settings, a_bits, b_bits, rng):
    settings = {key: value for key, value in settings.items() if "fraction_bits" not in key}
    table = rng.integers(-(1 << rng.choice([8, 40])), 1 << 8, (1 << a_bits, 1 << b_bits))
    settings |= {"inputs.format": f"uint{a_bits}", "weights.format": f"int{b_bits}", "product.multiplier": table}
    chip = unchecked_chip("int8", settings | {"zero_points": "fold"})
    images, filters = (
        operand(rng, f"uint{a_bits}", (1, 4, 3, 3), (-3, -2, -1)),
        operand(rng, f"int{b_bits}", (4, rng.choice([1, 4]), 2, 2), (-3, -2, -1)),
    )
    results = [
        chip.using(k).conv2d(images, filters, padding=1, groups=4 // filters.shape[1])
        for k in (KERNELS[0], "reference")
    ]
    assert len({(r.codes.tobytes(), str(r.overflows.by_stage), r.observed_bits) for r in results}) == 1
    assert results[0].observed_bits <= results[0].proven_bits


def test_a_multiplier_as_a_function_a_name_or_a_file(chip, tmp_path):
    def lossy(a, b):
        return (a & ~1) * (b if b < 8 else b - 16)

    hwsim.register_multiplier(lossy)
    np.save(tmp_path / "lossy.npy", [[lossy(a, b) for b in range(16)] for a in range(16)])
    (tmp_path / "npu.yaml").write_text("inputs.format: uint4\nweights.format: int4\nproduct.multiplier: lossy.npy")
    from_file = chip(tmp_path / "npu.yaml")
    for one in (
        from_file,
        chip(from_file, {"product.multiplier": "LOSSY"}),
        chip(from_file, {"product.multiplier": lossy}),
    ):
        one.save(tmp_path / "saved.yaml")
        assert chip(tmp_path / "saved.yaml").matmul([15, 3], [-8, 7]).values == -98
    with pytest.raises(hwsim.HwsimError, match="a file can only name a multiplier"):
        chip(from_file, {"product.multiplier": lambda a, b: a}).save(tmp_path / "saved.yaml")


@pytest.mark.parametrize(
    ("left", "right", "dtype", "bits"),
    [
        ("int8", "int8", "u2", 16),
        ("uint8", "int8", "u2", 16),
        ("int8", "int8", "i8", 16),
        ("int8", "int8", "u4", 32),
        ("int4", "int4", "u2", 8),
        ("uint8", "uint8", "i2", 16),
        ("uint8", "uint8", "u2", 16),
    ],
)
def test_a_multipliers_table_may_hold_bit_patterns(left, right, dtype, bits, tmp_path):
    a, b = (hwsim.get_format(name).value_table.astype(int) for name in (left, right))
    np.save(tmp_path / "table.npy", (np.outer(a, b) % 2**bits).astype(dtype))
    settings = {"inputs.format": left, "weights.format": right, "product.multiplier": tmp_path / "table.npy"}
    np.testing.assert_array_equal(
        hwsim.accelerator("int8", settings).matmul(a[:, None], b[None]).values, np.outer(a, b)
    )


def test_a_table_of_words_is_no_table_of_float_products():
    with pytest.raises(hwsim.HwsimError, match="save their float values"):
        hwsim.accelerator("fp16", {**both("fp8_e4m3"), "product.multiplier": np.ones((256, 256), np.uint16)})


def test_mitchells_multiplier(chip):
    assert chip("int8", {"product.multiplier": "mitchell"}).matmul([[3], [-5], [64], [0]], [3]).values.tolist() == [
        8,
        -14,
        192,
        0,
    ]
    assert chip("fp16", {**both("fp8_e4m3"), "product.multiplier": "mitchell"}).matmul([1.5], [0.75]).values == 1


def test_bits_and_a_format_replace_each_other():
    floats = hwsim.accelerator("int8", {"accumulator.format": "bf16"}).spec
    assert (floats.accumulator.bits, floats.accumulator.overflow, floats.is_integer) == (16, "ieee", False)
    edited = floats.to_dict()
    edited["accumulator"]["format"] = "fp32"
    assert hwsim.accelerator(edited).spec.accumulator.bits == 32
    again = floats.updated({"accumulator.bits": 24})
    assert (again.accumulator.format, again.accumulator.overflow, again.is_integer) == (None, "saturate", True)


class OwnRounding(hwsim.Format):
    name, bits = "own", 4

    def decode(self, codes):
        return codes

    def encode(self, x):
        return np.clip(x, 0, 15) // 1


@pytest.mark.parametrize(
    ("preset", "overrides", "message"),
    [
        ("fp16", {"accumulator.bits": 24, "accumulator.format": "fp32"}, "either bits or a format"),
        ("fp16", {"accumulator.overflow": "wrap"}, "fp16 cannot wrap"),
        ("fp16", {"accumulator.fraction_bits": 3}, "belongs to accumulator.bits"),
        ("fp16", {"accumulator.format": "mxfp4"}, "no format for one register"),
        ("fp16", {"accumulator.format": OwnRounding()}, "would round an exact sum twice"),
        ("fp16", {"accumulator.format": "posit16", "accumulator.flush_subnormals": True}, "needs a float"),
        (
            "fp16",
            {"accumulator.format": "fp32", "accumulator.rounding": "stochastic", "accumulator.random_bits": 30},
            "50 bits",
        ),
        ("fp16", {"product.drop_bits": 2}, "belong to integer datapaths"),
        ("fp16", {"bias.position": "last"}, "use first or output"),
        ("fp16", {"tree.format": "fp16"}, "does nothing while tree.size is 1"),
        ("fp16", {"tree.rounding": "floor"}, "does nothing until tree.format is set"),
        ("fp16", {"fused.normalize": True}, "does nothing until fused.alignment_bits is set"),
        ("fp16", {"product.multiplier": "mitchell"}, "at most 20 bits, not fp16 and fp16"),
        ("fp16", {"inputs.granularity": 32}, "needs inputs.dynamic"),
        ("fp16", {"accumulator.random_bits": 4}, "until accumulator.rounding is stochastic"),
        ("fp16", {"weights.headroom": 4}, "no range is chosen for this weights.format"),
        ("mxfp8", {"weights.power_of_two": True}, "by its own rule"),
        ("h100-fp8", {"accumulator.bits": 32}, "a fused unit rounds to a float"),
        ("h100-fp8", {"product.format": "fp16"}, "aligns exact products"),
        ("h100-fp8", {"fused.alignment_bits": 48}, "more than 53 bits"),
        ("h100-fp8", {"weights.granularity": 32}, "set partial.format, or fused.addend to late"),
        ("h100-fp8", {"fused.addend": "late", "fused.group_size": 4}, "need fused.addend: early, or fused.sum_bits"),
        ("h100-fp8", {"fused.sum_bits": 30}, "until fused.addend is late"),
        ("fp16", {"tree.order": "0 2"}, "each number from 0 to n − 1 once"),
        ("int8", {"tree.order": "1 0"}, "belongs to float datapaths"),
        ("fp16", {"accumulator.flush_c": "never"}, "until accumulator.flush_subnormals is set"),
        ("mxfp8", {"convolution.order": "chw"}, "must end in c"),
        ("int8", {"inputs.flush_subnormals": True}, "int8 has no subnormals"),
        ("int8", {"product.multiplier": np.zeros((16, 16))}, r"a table of shape \(256, 256\)"),
        ("int8", {"product.multiplier": "mitchel"}, "did you mean 'mitchell'"),
        ("int8", {"product.multiplier": "lost.npy"}, "cannot read .*lost.npy"),
        ("int8", {"product.multiplier": lambda a, b: a.nothing}, "failed: .*AttributeError"),
        ("tflite", {"product.multiplier": "mitchell"}, "must be fold or unsupported"),
    ],
)
def test_refused_when_the_spec_is_read(preset, overrides, message):
    with pytest.raises(hwsim.HwsimError, match=message):
        hwsim.accelerator(preset, overrides)


@pytest.mark.parametrize(
    ("preset", "overrides", "operands", "message"),
    [
        ("fp16", {}, ([1, 0.1], [1, 1]), r"a\[1\] = 0.1 is not a value of fp16"),
        ("fp16", {}, ([1], [1], 0.1), "c = 0.1 is not a value of fp16"),
        ("fp16", {"accumulator.bits": 80}, ([np.inf], [1]), "the accumulator has no NaN"),
        ("int8", both("fp8_e4m3"), ([np.nan], [1]), r"a\[0\] = nan, and a fixed-point accumulator has no"),
        ("mxfp8", {}, (np.ones((2, 64)), hwsim.quantize(np.ones((64, 40)), "mxfp8")), "blocks of b do not run along k"),
        ("mxfp8", {}, ([1.01], [1]), "use hwsim.quantize"),
        ("mxfp8", {}, (hwsim.quantize([1], "mxfp4"), [1]), "a is mxfp4, but inputs.format is mxfp8_e4m3"),
    ],
)
def test_bad_operands(preset, overrides, operands, message):
    with pytest.raises(hwsim.HwsimError, match=message):
        hwsim.accelerator(preset, overrides).matmul(*operands)


def test_a_slow_path_says_so_before_it_runs(hwsim_cli):
    with pytest.warns(SlowPathWarning, match="posit32_2.* only the slow reference"):
        chip = hwsim.accelerator("fp16", {"accumulator.format": "posit32_2"})
    assert chip.matmul([1, 2.0**-14], [1, 2.0**-14]).values == 1
    wide = np.resize([2.0**100, 1, 2.0**-100], (200, 200))
    with pytest.warns(SlowPathWarning, match="span more bits"):
        hwsim.accelerator("fp16", {**both("bf16"), "accumulator.format": "exact"}).matmul(wide, np.ones(200))
    ran = hwsim_cli("run digits-resnet --hw fp16 --set accumulator.format=posit32_2 --data lost.npy")
    assert ran.err.startswith("warning: accumulator.format, posit32_2")


def test_later_rules_switch_a_register_between_bits_and_a_format():
    spec = hwsim.accelerator(
        "int8", {"layers": {"*": {"accumulator.format": "fp16"}, "fc": {"accumulator.bits": 16}}}
    ).spec
    assert [spec.for_layer(name, "linear").accumulator_name for name in ("fc", "other")] == ["16-bit", "fp16"]
    assert spec.updated({"layers.fc.accumulator.format": "fp32"}).for_layer("fc", "linear").accumulator_name == "fp32"


@pytest.mark.parametrize("overrides", [{"product.format": "fp32"}, {"product.multiplier": lambda a, b: a * b * 0.999}])
def test_the_binary_point_leaves_room_for_products_that_have_fractions(overrides):
    chip = hwsim.accelerator("int8", {**both("uint8"), "inputs.symmetric": True, **overrides})
    assert chip.matmul([3, 255], [5, 255]).values == pytest.approx(65040, rel=0.002)


def test_a_users_multiplier_is_not_lent_to_other_formats():
    spec = hwsim.accelerator("int8", {"inputs.format": "uint8", "product.multiplier": lambda a, b: a * b}).spec
    with pytest.raises(hwsim.HwsimError, match=r"multiplies uint8 by uint8, but .* reads codes of uint8 and int8"):
        spec.for_layer("scores", "matmul")
    assert spec.updated({"layers.kind:matmul.product.multiplier": None}).for_layer("scores", "matmul").is_integer


def test_two_formats_of_one_name_do_not_share_a_table():
    for top in (2, 8):
        settings = {**both(hwsim.Codebook([-1, 0, 1, top], "mine")), "product.multiplier": "mitchell"}
        assert hwsim.accelerator("fp16", settings).matmul([top], [top]).values == top**2
