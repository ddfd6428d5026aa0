"""Small inputs that similar tools get wrong, and facts about real hardware."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hwsim
from hwsim.models.zoo import load_builtin
from tests.support.networks import Function, compiled
from tests.support.strategies import KERNELS

EXACT_INPUTS = {"calibration": "minmax", "symmetric": True}


@pytest.fixture(params=[*KERNELS, "reference"])
def chip(request):
    return lambda preset="int8", overrides=None: hwsim.accelerator(preset, overrides, kernels=request.param)


def test_no_hidden_narrow_stage(chip):
    assert chip("int8", {"inputs.format": "uint8"}).matmul([211, 171], [71, 107]).values == 33278


@pytest.mark.parametrize(("overflow", "expected"), [("saturate", 32767), ("wrap", -17149)])
def test_the_limit_is_applied(chip, overflow, expected):
    result = chip("int8", {"accumulator.bits": 16, "accumulator.overflow": overflow}).matmul([127] * 3, [127] * 3)
    assert (result.values, result.codes, result.overflows) == (expected, expected % 65536, 1)


def test_saturation_happens_at_every_step(chip):
    result = chip("int8", {"accumulator.bits": 16}).matmul([127, 127, 127, -127], [127] * 4)
    assert (result.values, result.overflows, result.observed_bits) == (16638, 1, 17)


def test_an_adder_tree_is_exact_inside(chip):
    assert (
        chip("int8", {"accumulator.bits": 16, "tree.size": 4}).matmul([127, 127, 127, -127], [127] * 4).values == 32258
    )


@pytest.mark.parametrize(("preset", "expected", "events"), [("gemmini-os", -524288, 1), ("gemmini-ws", 524288, 0)])
def test_gemminis_narrow_port(chip, preset, expected, events):
    result = chip(preset).matmul([-128] * 32, [-128] * 32)
    assert (result.values, result.overflows, result.overflows["partial"]) == (expected, events, events)


def test_sums_past_float32(chip):
    assert chip().matmul([127] * 2049, [127] * 2049).values == 33048321


@pytest.mark.parametrize(("start", "bits"), [(2**31, 33), (2**31 - 1, 32), (-(2**31), 32), (2**62, 64)])
def test_widths_come_from_integers(chip, start, bits):
    result = chip("int8", {"accumulator.bits": 64}).matmul([0], [0], start)
    assert (result.values, result.observed_bits, result.proven_bits) == (start, bits, bits)


def test_products_of_the_widest_formats(chip):
    wide = chip("int8", {"inputs.format": "uint32", "weights.format": "uint32", "accumulator.bits": 64})
    result = wide.matmul([2**32 - 1] * 3, [2**32 - 1] * 3)
    assert (result.values, result.overflows, result.observed_bits) == (2**63 - 1, 3, 67)


@pytest.mark.parametrize("bad", [200, -129, 0.5, np.nan, np.inf, 2**70])
def test_an_operand_too_wide_for_its_port(bad):
    with pytest.raises(hwsim.HwsimError, match=r"a\[0, 1\] = .* is not a value of int8"):
        hwsim.accelerator().matmul([[1, bad]], [[1], [1]])


def test_a_preload_past_64_bits_saturates_and_counts(chip):
    wide = chip("int8", {"inputs.format": "uint32", "weights.format": "uint32", "accumulator.bits": 64})
    a = b = hwsim.QTensor([0], "uint32", zero_point=2**32 - 1)
    result = wide.matmul(a, b, 5)
    assert (result.values, result.overflows["bias"], result.overflow_map()) == (2**63 - 1, 2, 2)


def test_truncated_products(chip):
    result = chip("int8", {"product.drop_bits": 2}).matmul([3, -3], [3, 3], 8)
    assert (result.registers, result.values) == (2 + 2 - 3, 4)


def test_fixed_point_keeps_its_binary_point(chip):
    result = chip("int8", {"inputs.format": "fixed8_4", "weights.format": "fixed8_6"}).matmul(
        [1.5, -0.0625], [0.25, 1], 2
    )
    assert (result.values, result.codes) == (2.3125, 2368)


@pytest.mark.parametrize(("position", "expected", "events"), [("first", 27, 1), ("last", 100, 0), ("output", 100, 0)])
def test_where_the_bias_enters(position, expected, events):
    model = nn.Linear(2, 1)
    model.weight.data, model.bias.data = torch.tensor([[1.0, -1.0]]), torch.tensor([100.0])
    overrides = {
        "weights.format": "int2",
        "inputs": EXACT_INPUTS,
        "accumulator.bits": 8,
        "bias.position": position,
    }
    sim = compiled(model, torch.tensor([[127.0, 0.0]]), overrides)
    assert (sim(torch.tensor([[100.0, 100.0]])).round(), sim.report().overflows) == (expected, events)


@pytest.mark.parametrize(("mode", "bits"), [("fold", 16), ("subtract", 1)])
def test_folding_zero_points_moves_the_running_sums(chip, mode, bits):
    a = hwsim.QTensor([0x80, 0x80], "int8", zero_point=-128)
    result = chip("int8", {"zero_points": mode}).matmul(a, [127, 127])
    assert (result.values, result.observed_bits) == (0, bits)


@pytest.mark.parametrize(("order", "expected"), [("hwc", 0), ("chw", -127)])
def test_the_order_of_k_in_a_convolution(chip, order, expected):
    filters = np.array([[[[127, 127]], [[-127, -127]]]])
    narrow = chip("int8", {"accumulator.bits": 8, "convolution.order": order})
    assert narrow.conv2d(np.ones((1, 2, 1, 2)), filters).values == expected


def test_nvdla_sums_a_block_of_channels_at_a_time(chip):
    # 3 channels leave most of the tree idle, so each of the 2 taps is a step of its own.
    filters = np.array([[[[100, -100]], [[100, -100]], [[-50, 50]]]])
    result = chip("nvdla", {"accumulator.bits": 8}).conv2d(np.ones((1, 3, 1, 2)), filters)
    assert (result.values, result.overflows, result.cycles) == (127 - 150, 1, 2)


@pytest.mark.parametrize(
    ("preset", "overrides", "expected"),
    [
        ("tflite", {}, [2, -1, -2, 3, -3]),
        ("int8", {"requantize.rounding": "nearest_up"}, [1, -1, -1, 3, -2]),
        ("nvdla", {}, [1, -1, -2, 3, -3]),
        ("gemmini-ws", {}, [1, -1, -2, 2, -2]),
    ],
)
def test_requantization_at_a_quarter(chip, preset, overrides, expected):
    on = chip(preset, overrides)
    assert on.requantize(on.matmul([[5], [-5], [-6], [10], [-10]], [1]), 0.25).values.tolist() == expected


def test_gemminis_float_scale(chip):
    on = chip("gemmini-os")
    assert on.requantize(on.matmul([[5], [-25], [127]], [1]), [0.1, 0.1, 9]).values.tolist() == [0, -2, 127]


@pytest.mark.parametrize(("dataflow", "cycles"), [("ws", 176), ("os", 126), ("is", 152)])
def test_cycles_are_scale_sims(dataflow, cycles):
    chip = hwsim.accelerator("int8", {"array": {"rows": 4, "cols": 6, "dataflow": dataflow}})
    result = chip.matmul(np.ones((10, 13)), np.ones((13, 7)))
    assert (result.cycles, result.utilization) == (cycles, 910 / (24 * cycles))


@pytest.mark.parametrize(("mode", "register"), [("fold", 50 * 8 + 60 - 50 * 9), ("subtract", 10)])
def test_padding_takes_the_zero_point(chip, mode, register):
    image = hwsim.QTensor([[[[60]]]], "int8", 0.5, zero_point=50)
    result = chip("int8", {"zero_points": mode}).conv2d(image, np.ones((1, 1, 3, 3)), padding=1)
    assert (result.values, result.dequantize()) == (register, 5.0)


def unit_scale_layer(bias):
    """With inputs up to 127, both scales are 1."""
    model = nn.Sequential(nn.Linear(1, 1))
    model[0].weight.data, model[0].bias.data = torch.tensor([[127.0]]), torch.tensor([bias])
    return model, torch.tensor([[127.0], [0.0]])


def test_the_bias_is_rounded_to_nearest():
    model, x = unit_scale_layer(-890.85)
    layer = compiled(model, x, {"inputs": EXACT_INPUTS}).trace(x)["0"]
    assert (layer.bias.tolist(), layer.accumulators[1]) == ([-891], -891)


@pytest.mark.parametrize(("key", "stage"), [("bias.bits", "bias"), ("accumulator.bits", "accumulator")])
def test_a_bias_that_does_not_fit_is_reported(key, stage):
    model, x = unit_scale_layer(-890.85)
    with pytest.warns(hwsim.HwsimWarning, match=f"0: 1 of 1 biases do not fit the 10-bit {stage}.*need 11 bits"):
        sim = compiled(model, x, {"inputs": EXACT_INPUTS, key: 10})
    sim(x[1:])
    assert sim.report().layers[0].overflows_by_stage[stage] == 1
    assert "do not fit" in str(sim.report())


def test_a_dead_channel_keeps_its_bias_without_widening_the_accumulator():
    model, x = nn.Linear(16, 2), torch.randn(32, 16)
    model.weight.data[1] *= 1e-9
    sim = compiled(model, x)
    torch.testing.assert_close(sim(x)[:, 1], model(x)[:, 1], atol=1e-3, rtol=0)
    assert sim.report().layers[0].observed_bits <= 18
    assert "1 channels have a bias but next to no weights" in sim.report().notes[0]


def test_a_residual_add_rescales_each_branch():
    model = Function(lambda m, x: m.small(x) + 1 * m.large(x), small=nn.Linear(8, 8), large=nn.Linear(8, 8))
    model.large.weight.data *= 7
    x = torch.randn(64, 8)
    add = compiled(model, x, {"outputs.symmetric": False}).trace(x)["add"]
    ratios = [float(q.scale / add.outputs.scale) for q in add.operands]
    shift = 21 - int(np.floor(np.log2(max(ratios))))
    total = sum(round(r * 2**shift) * (q.values - q.zero_point) for r, q in zip(ratios, add.operands, strict=True))
    assert max(ratios) > 3 * min(ratios)
    np.testing.assert_array_equal(add.outputs.values, np.rint(total / 2**shift) + add.outputs.zero_point)


def test_an_average_pool_has_room_for_its_sum():
    model, x = nn.Sequential(nn.Conv2d(1, 1, 1, bias=False), nn.AvgPool2d(7)), torch.ones(2, 1, 7, 7)
    model[0].weight.data.fill_(1)
    pool = compiled(model, x, {"outputs": {"format": "int8", "headroom": 1}}).trace(x)["1.avg_pool2d"]
    assert (pool.operands[0].values == 127).all()
    assert (pool.outputs.values == 127).all()


def test_static_scales_stay_put():
    model, x = nn.Sequential(nn.Linear(8, 8)), torch.randn(16, 8)
    sim = compiled(model, x)
    before, logits = sim.trace(x)["0"], sim(x)
    sim(100 * x)
    after = sim.trace(100 * x)["0"]
    assert (after.inputs.scale, after.outputs.scale) == (before.inputs.scale, before.outputs.scale)
    assert torch.equal(sim(x), logits)
    assert sim.report().off_array[0].clipped > 100


def test_an_outlier_changes_only_its_own_tokens_scale():
    chip = hwsim.accelerator("int8", {"inputs.dynamic": True, "inputs.granularity": "token"})
    x = torch.randn(2, 5, 8)
    sim, loud = hwsim.compile(nn.Sequential(nn.Linear(8, 8)), chip, example=x), x.clone()
    loud[1, 3, 0] = 1000
    changed = sim.trace(x)["0"].inputs.scale != sim.trace(loud)["0"].inputs.scale
    assert np.argwhere(changed).tolist() == [[1, 3, 0]]
    assert [op.name for op in sim.report().off_array] == ["0.quantize", "0.dequantize", "0.bias"]


@pytest.mark.parametrize("name", ["patch_embed", "blocks.0.attn.context", "head"])
@pytest.mark.filterwarnings("ignore::hwsim.HwsimWarning")
def test_traced_operands_give_the_traced_outputs(digits, name):
    sim = compiled(load_builtin("digits-vit"), digits.calibration, {"inputs.symmetric": False})
    layer = sim.trace(digits.images[:4])[name]
    a, b = (torch.tensor(q.values - q.zero_point) for q in (layer.inputs, layer.weights))
    bias = None if layer.bias is None else torch.tensor(layer.bias)
    sums = (F.conv2d(a, b, bias, stride=2) if name == "patch_embed" else a @ b + (0 if bias is None else bias)).numpy()
    np.testing.assert_array_equal(layer.accumulators, sums)
    columns = (-1, 1, 1) if name == "patch_embed" else (-1,)
    scaled = np.rint(sums * layer.multiplier.reshape(columns) / 2.0 ** layer.shift.reshape(columns))
    fmt = layer.outputs.format
    np.testing.assert_array_equal(layer.outputs.values, np.clip(scaled + layer.outputs.zero_point, fmt.low, fmt.high))


def test_pruned_weights_stay_zero():
    from torch.nn.utils import prune

    model, x = nn.Sequential(nn.Linear(8, 6)), torch.randn(4, 8)
    prune.random_unstructured(model[0], "weight", 0.5)
    weights = compiled(model, x).trace(x)["0"].weights
    np.testing.assert_array_equal(weights.dequantize().T != 0, model[0].weight_mask.bool())
