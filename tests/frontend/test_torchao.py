"""Models from torchao's `quantize_`: their codes, their scales and each layer's output, against torchao's own."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torchao import quantization as ao
from torchao.float8.inference import Float8MMConfig
from torchao.prototype import qat as block_qat
from torchao.prototype.mx_formats import inference_workflow as mx
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, QuantizeTensorToNVFP4Kwargs, per_tensor_amax_to_scale
from torchao.quantization import MappingType, PerGroup, PerRow, PerTensor, qat
from torchao.quantization.granularity import PerBlock
from torchao.quantization.quantize_.common import KernelPreference
from torchao.quantization.quantize_.workflows import Int8Tensor, QuantizeTensorToFloat8Kwargs

import hwsim
from hwsim.errors import DataError, ModelError
from hwsim.frontend.capture import Capture
from hwsim.frontend.pipeline import simulation
from hwsim.graph.torchao_rule import TorchaoRule
from tests.support.networks import Function

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torchao", "ignore::DeprecationWarning")

K, N = 64, 16
FP4, E4M3, E5M2 = torch.float4_e2m1fn_x2, torch.float8_e4m3fn, torch.float8_e5m2
ASYMMETRIC = MappingType.ASYMMETRIC
Intx = qat.IntxFakeQuantizeConfig
BY_TOKEN = Intx(torch.int8, "per_token", is_symmetric=False)


def trained(inputs, weights):
    return qat.QATConfig(activation_config=inputs, weight_config=weights, step="prepare")


def float8(granularity):
    """What Float8DynamicActivationFloat8WeightConfig makes, which itself asks for a GPU."""
    inputs, mm = QuantizeTensorToFloat8Kwargs(E4M3, granularity), Float8MMConfig(use_fast_accum=True)
    return lambda w: ao.Float8Tensor.from_hp(w, E4M3, granularity, mm, act_quant_kwargs=inputs)


def to_nvfp4(x, **options):
    return NVFP4Tensor.to_nvfp4(x, per_tensor_scale=per_tensor_amax_to_scale(x.abs().max()), **options)


def nvfp4(w):
    inputs = QuantizeTensorToNVFP4Kwargs(use_dynamic_per_tensor_scale=True)
    return to_nvfp4(w, is_swizzled_scales=True, act_quant_kwargs=inputs)


def smoothed(w):
    weights = Int8Tensor.from_hp(w, PerRow())
    weights.act_pre_scale = torch.rand(K) + 0.5
    return weights


def linear(config, dtype=torch.float32):
    model = nn.Sequential(nn.Linear(K, N)).to(dtype)
    if callable(config):
        model[0].weight = nn.Parameter(config(model[0].weight.detach()), False)
    else:
        ao.quantize_(model, config)
    return model[0]


def formats(inputs, weights, **keys):
    return {"inputs.format": inputs, "weights.format": weights, "accumulator.format": "fp32"} | keys


def in_groups(inputs, weights="int4"):
    return formats(inputs, weights) | {"weights.granularity": 32}


FP8 = formats("fp8_e4m3", "fp8_e4m3")
STATIC = ao.Int8StaticActivationInt8WeightConfig(torch.tensor([[0.03]]), granularity=PerTensor())
CASES = {
    torch.float32: {
        "w8": (ao.Int8WeightOnlyConfig(), formats("fp32", "int8")),
        "w8_groups": (ao.Int8WeightOnlyConfig(granularity=PerGroup(32)), in_groups("fp32", "int8")),
        "w4_zero_points": (ao.IntxWeightOnlyConfig(torch.int4, PerGroup(32), ASYMMETRIC), in_groups("fp32")),
        "w8a8": (ao.Int8DynamicActivationInt8WeightConfig(), {}),
        "w8a8_unsigned": (ao.Int8DynamicActivationInt8WeightConfig(), {"inputs.format": "uint8"}),
        "w8a8_zero_points": (ao.Int8DynamicActivationInt8WeightConfig(act_mapping_type=ASYMMETRIC), {}),
        "w8a8_tensor": (ao.Int8DynamicActivationInt8WeightConfig(granularity=PerTensor()), {}),
        "w8a8_static": (STATIC, {"bias.position": "output", "requantize.readout_shift": -12}),
        "w4a8": (ao.Int8DynamicActivationIntxWeightConfig(torch.int4, PerGroup(32)), in_groups("int8")),
        "smoothed": (smoothed, formats("fp32", "int8")),
        "fp8_weights": (ao.Float8WeightOnlyConfig(), formats("fp32", "fp8_e4m3")),
        "fp8_tensor": (float8(PerTensor()), FP8),
        "nvfp4_weights": (mx.NVFP4WeightOnlyConfig(), formats("fp32", "nvfp4")),
        "qat_w4a8": (trained(BY_TOKEN, Intx(torch.int4, group_size=32)), in_groups("int8")),
        "qat_zero_points": (trained(None, Intx(torch.int4, group_size=32, is_symmetric=False)), in_groups("fp32")),
        "qat_fp8": (trained(qat.Float8FakeQuantizeConfig(), qat.Float8FakeQuantizeConfig()), FP8),
        "qat_mx": (trained(*[block_qat.MXFakeQuantizeConfig()] * 2), formats("mxfp4", "mxfp4")),
    },
    torch.bfloat16: {
        "w8a8": (ao.Int8DynamicActivationInt8WeightConfig(), {}),
        "w4a8": (ao.Int8DynamicActivationIntxWeightConfig(torch.int4, PerGroup(32)), in_groups("int8")),
        "fp8_rows": (float8(PerRow()), FP8),
        "mxfp8": (
            mx.MXDynamicActivationMXWeightConfig(kernel_preference=KernelPreference.EMULATED),
            formats("mxfp8", "mxfp8"),
        ),
        "nvfp4": (nvfp4, formats("nvfp4", "nvfp4")),
    },
}


def side_by_side(layers):
    return Function(lambda m, x: {name: layer(x) for name, layer in m.named_children()}, **layers)


def own_codes(layer):
    """The weights' codes and their scales, as torchao holds them."""
    weights = layer.weight
    if hasattr(layer, "weight_config"):
        weights = MXTensor.to_mx(weights.detach(), FP4, 32, ScaleCalculationMode.RCEIL)
    elif (quantizer := copy.deepcopy(getattr(layer, "weight_fake_quantizer", None))) is not None:
        values = quantizer(weights.detach())
        if isinstance(quantizer.config, Intx):
            steps = values / quantizer.scale.repeat_interleave(32, 1)
            return (steps.round() + quantizer.zero_point.repeat_interleave(32, 1)).numpy(), quantizer.scale.numpy()
        weights = ao.Float8Tensor.from_hp(weights.detach())
    return codes_and_scales(weights)


def codes_and_scales(x):
    codes, scales = x.qdata, x.scale
    if isinstance(x, MXTensor) and x.is_swizzled_scales:
        from torchao.prototype.mx_formats.utils import from_blocked

        scales = from_blocked(scales.view(torch.uint8), len(x), x.shape[1] // 32).view(scales.dtype)
    scales = x.get_hp_scales() if isinstance(x, NVFP4Tensor) else scales
    codes = (codes.view(torch.uint8) if codes.dtype != torch.int8 else codes).numpy()
    if codes.size < x.numel():
        codes = hwsim.unpack(codes.tobytes(), 4, x.numel(), order="lsb").reshape(x.shape)
    return codes, scales.float().numpy()


def assert_same_codes(ours, codes, scales, name=""):
    assert np.array_equal(ours.stored, codes), name
    assert np.array_equal(np.float32(ours.scale).ravel(), scales.ravel()), name


@pytest.mark.parametrize("dtype", CASES)
def test_each_layer_keeps_its_codes_and_gives_torchaos_output(dtype, tmp_path):
    model = side_by_side({name: linear(config, dtype) for name, (config, _) in CASES[dtype].items()})
    chip = hwsim.accelerator("int8", {"layers": {name: keys for name, (_, keys) in CASES[dtype].items() if keys}})
    x, before = torch.randn(3, 2, K).to(dtype), {path: dict(vars(module)) for path, module in model.named_modules()}
    weights = dict(model.named_parameters())
    sim = hwsim.compile(model, chip, example=x)
    assert all(weights[name] is x for name, x in model.named_parameters())
    assert all(vars(module).keys() == before[path].keys() for path, module in model.named_modules())
    assert all(module.scale is None for module in model.modules() if isinstance(module, qat.IntxFakeQuantizer))

    trace, found = sim.trace(x), sim(x)
    for name, layer in model.named_children():
        assert_same_codes(trace[name].weights.transposed((1, 0)), *own_codes(layer), name)
        with torch.no_grad():
            if name == "nvfp4":  # Its kernel needs a GPU.
                rows = torch.stack([to_nvfp4(sample).dequantize(torch.float32) for sample in x])
                expected = rows @ layer.weight.dequantize(torch.float32).T + layer.bias
            else:
                expected = torch.stack([layer(sample) for sample in x]).float()
        tolerance = 1e-5 if dtype == torch.float32 or name == "nvfp4" else 2**-7
        assert (found[name] - expected).abs().max() <= tolerance * expected.abs().max(), name

    sim.save(tmp_path / "saved.hwsim")
    again = hwsim.load(tmp_path / "saved.hwsim")(x[1:2].float())
    assert all(torch.equal(again[name], found[name][1:2]) for name in found)


def int8_quantizer(method, granularity):
    def quantize(x):
        return Int8Tensor.from_hp(x, granularity, MappingType[method.upper()])

    return quantize, ("int8", method, -128, 127, 2.0**-23), granularity == PerRow()


def float8_quantizer(dtype, granularity, group=None, least=1e-12, most=None):
    def quantize(x):
        return ao.Float8Tensor.from_hp(x, dtype, granularity, hp_value_lb=least, hp_value_ub=most)

    return quantize, (str(dtype)[6:], "float8", 0, 0, least, most, group), granularity != PerTensor()


def mx_quantizer(name, dtype, mode):
    return lambda x: MXTensor.to_mx(x, dtype, 32, mode), (name, mode.name.lower(), 0, 0, None, None, 32), True


QUANTIZERS = [
    *(int8_quantizer(method, by) for method in ("symmetric", "asymmetric") for by in (PerRow(), PerTensor())),
    float8_quantizer(E4M3, PerRow()),
    float8_quantizer(E5M2, PerTensor(), most=30.1),
    float8_quantizer(E4M3, PerBlock([1, 32]), 32),
    *(
        mx_quantizer(name, dtype, mode)
        for name, dtype in {"mxfp8": E4M3, "mxfp8_e5m2": E5M2, "mxfp6_e3m2": "fp6_e3m2", "mxfp4": FP4}.items()
        for mode in ScaleCalculationMode
    ),
    (to_nvfp4, ("nvfp4", "nvfp4", 0, 0, None, None, 16), False),
]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_inputs_get_torchaos_codes_and_scales(dtype):
    x = (torch.randn(200, K) * 2.0 ** torch.randint(-12, 8, (200, 1))).to(dtype)
    x[0], x[1], x[2], x[3] = 0, x[1].abs(), torch.arange(K) - 8, torch.arange(K) * 7 + 7
    for quantize, (name, *settings), by_token in QUANTIZERS:
        rule = TorchaoRule(hwsim.get_format(name), *settings, precision=str(dtype)[6:])
        ours, theirs = rule.quantize(x.float().numpy(), by_token), quantize(x)
        assert_same_codes(ours, *codes_and_scales(theirs), str(rule))
        if isinstance(theirs, Int8Tensor):
            assert (ours.zero_point == theirs.zero_point.numpy()).all()
    with pytest.raises(DataError, match="no scale can be chosen"):
        rule.quantize(np.full((1, K), np.inf, np.float32), False)


@pytest.mark.parametrize("name", ["w4a8", "nvfp4"])
def test_a_refusal_names_the_keys_that_hold_the_codes(name):
    config, _ = CASES[torch.bfloat16][name]
    capture = Capture(nn.Sequential(linear(config)), example=torch.randn(2, K))
    for preset in ("int8", "mxfp8"):
        with pytest.raises(ModelError, match=r"layer 0 has quantized .* whose codes .*; set ") as refusal:
            simulation(capture, hwsim.accelerator(preset))
        keys = dict(pair.split("=") for pair in str(refusal.value).partition("; set ")[2].split(", "))
        assert len(simulation(capture, hwsim.accelerator(preset, keys)).program.layers) == 1


def by_hand(function):
    return Function(function, fc=linear(ao.Int8WeightOnlyConfig()))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda: linear(qat.QATConfig(ao.Int4WeightOnlyConfig(32), step="prepare")), "offsets .* IntxWeightOnlyConfig"),
        (lambda: linear(trained(Intx(torch.int8, group_size=32), Intx(torch.int4, group_size=32))), "inputs .*Group"),
        (lambda: linear(trained(BY_TOKEN, None)), "quantized inputs but float weights"),
        (lambda: linear(lambda w: ao.to_nf4(w, 32, 2)), "torchao's NF4Tensor"),
        (lambda: mx.NVFP4ObservedLinear(K, N), "only observes"),
        (lambda: by_hand(lambda m, x: x @ (m.fc.weight + 1).T), "aten.add.* takes weights that torchao quantized"),
    ],
)
def test_what_is_not_imported_is_refused_by_name(model, message):
    with pytest.raises(ModelError, match=message):
        Capture(model(), example=torch.randn(2, K))


def test_a_llama_decodes_with_its_cache_on_torchaos_codes():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=48, num_hidden_layers=1, **sizes)).eval()
    model.model.layers[0].input_layernorm.weight.data.uniform_(0.5, 2)  # Or the embedding's codes would meet ties.
    ao.quantize_(model, ao.Int8DynamicActivationIntxWeightConfig(torch.int4, PerGroup(16)))
    ao.quantize_(model, ao.IntxWeightOnlyConfig(), lambda module, _: isinstance(module, nn.Embedding))
    ids, keys = torch.randint(3, 48, (1, 6)), {"weights.format": "int4", "weights.granularity": 16}
    rules = {"kind:linear": keys | {"accumulator.format": "fp32"}}
    sim = hwsim.compile(model, hwsim.accelerator("int8-llm", {"layers": rules}), [ids])
    layers = [layer for layer in sim.trace(ids).layers if layer.layer.kind == "linear"]
    assert len(layers) == 8
    for layer in layers:
        assert_same_codes(layer.weights.transposed((1, 0)), *codes_and_scales(model.get_submodule(layer.name).weight))
    _, cache = sim.step(ids[:, :5])
    assert torch.equal(sim.step(ids[:, 5:], cache)[0], sim(ids).logits[:, 5:])

    check = hwsim.check_runtime(sim, model, ids)
    assert (check.first.name, check.first.tensor) == ("model.layers.0.self_attn.o_proj", "input codes")
    assert "an operand of model.layers.0.self_attn.context, which stays in float" in check.reason
    sim = simulation(sim.capture, hwsim.accelerator(sim.chip, check.keys))
    assert hwsim.check_runtime(sim, model, ids).matches
    assert torch.equal(sim.generate(ids, 4), model.generate(ids, max_new_tokens=4, do_sample=False))
