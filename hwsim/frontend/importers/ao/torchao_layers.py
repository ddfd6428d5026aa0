"""Layers that torchao's `quantize_` has changed, for inference or for QAT, as plain layers that hold their codes.

Classes are known by name, and torchao is imported only once a model has shown that it is installed.
"""

import copy
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from hwsim.errors import ModelError
from hwsim.formats import IntegerFormat, get_format
from hwsim.frontend.quantizers import Levels
from hwsim.frontend.schemes import Scheme, dequantize_blocks, per_element
from hwsim.graph.torchao_rule import TorchaoRule

_FLOAT_OFFSETS = "whose groups have offsets that are no whole number of steps"
_USE_INTX = "quantize it with IntxWeightOnlyConfig or Int8DynamicActivationIntxWeightConfig"
_INT8 = IntegerFormat(8)
_FLOAT32_EPSILON = torch.finfo(torch.float32).eps


class Quantized(NamedTuple):
    """The elements' values, and a scale and a zero point for each block of them."""

    codes: Tensor
    scales: Tensor
    zero_points: Tensor
    scheme: Scheme
    input_factors: Tensor | None = None
    """What SmoothQuant and AWQ multiply the layer's input by."""


class _NotImportedError(Exception):
    """Its text completes 'the module X has ...'."""


def is_torchao_tensor(x: object) -> bool:
    return isinstance(x, Tensor) and type(x).__module__.startswith("torchao.")


def _torchao_class(module: nn.Module) -> type | None:
    own = (base for base in type(module).__mro__ if base.__module__.startswith("torchao."))
    return next(
        (x for x in own if not x.__module__.startswith(("torchao.quantization.pt2e", "torchao.sparsity"))), None
    )


def is_torchao_layer(module: nn.Module) -> bool:
    tensors = (*module.parameters(recurse=False), *module.buffers(recurse=False))
    return _torchao_class(module) is not None or any(map(is_torchao_tensor, tensors))


def has_torchao_layers(model: nn.Module) -> bool:
    return any(map(is_torchao_layer, model.modules()))


def quantized_weights(module: nn.Module, path: str) -> dict[str, Quantized]:
    """The quantized tensors of one module, by name."""
    tensors = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
    try:
        with torch.no_grad():
            if (own := _torchao_class(module)) is None:
                return {name: _tensor(x) for name, x in tensors if is_torchao_tensor(x)}
            read = _reader(_MODULES, own)
            if type(module).forward is not getattr(own, "forward", None):
                raise _NotImportedError(f"a forward of its own in place of {own.__name__}'s")
            return {} if (found := read(module)) is None else {"weight": found}
    except _NotImportedError as error:
        raise ModelError(f"{f'the module {path}' if path else 'the model'} has {error}") from None


def _reader(readers: dict[str, Any], cls: type) -> Any:
    if read := next((readers[x.__name__] for x in cls.__mro__ if x.__name__ in readers), None):
        return read
    reason = _FLOAT_OFFSETS if cls.__name__.startswith(("Int4", "WeightOnlyInt4")) else "which hwsim does not import"
    if "Observed" in cls.__name__:
        raise _NotImportedError(f"torchao's {cls.__name__}, which only observes; finish with step='convert'")
    raise _NotImportedError(f"torchao's {cls.__name__}, {reason}; {_USE_INTX}, or compile the float model")


def _tensor(weight: Tensor) -> Quantized:
    return _confirmed(_reader(_TENSORS, type(weight))(weight), weight.dequantize())


def _confirmed(found: Quantized, values: Tensor) -> Quantized:
    """Another release of torchao may lay its tensors out in another way, so compare with its own values."""
    ours, own = dequantize_blocks(*found[:3], ""), values.detach().cpu().float().nan_to_num()
    limits = torch.finfo(values.dtype)
    if not torch.allclose(ours, own, 4 * limits.eps, limits.smallest_normal):
        raise _NotImportedError("codes that do not give torchao's own values; hwsim reads those of torchao 0.18")
    return found


def _name(dtype: Any) -> str:
    return str(dtype).rpartition(".")[2].lower()


def _range(dtype: Any) -> tuple[int, int]:
    fmt = get_format(_name(dtype))
    assert isinstance(fmt, IntegerFormat)
    return fmt.low, fmt.high


def _quantized(codes: Tensor, scales: Tensor, zeros: Tensor | None, dtype: Any, **scheme: Any) -> Quantized:
    """Copy the parts to the CPU. `scales` has an axis for each of the codes', or a row of them for each output."""
    fmt = get_format(_name(dtype))
    codes, scales = codes.detach().cpu(), scales.detach().cpu()
    scales = scales if scales.ndim == codes.ndim else scales.reshape(len(codes) if scales.numel() > 1 else 1, -1)
    zeros = torch.zeros([1] * codes.ndim) if zeros is None or not zeros.any() else zeros.cpu().reshape(scales.shape)
    if (zeros % 1).any():
        raise _NotImportedError(f"weights {_FLOAT_OFFSETS}; {_USE_INTX}")
    if isinstance(fmt, IntegerFormat):
        codes = codes.to(torch.int8 if fmt.low >= -128 and fmt.high < 128 else torch.int32, copy=True)
    else:
        codes = codes.half()  # It holds every value of the 8-bit formats.
    # Weights that are all zero get the scale 0, and then the codes of 0/0.
    if (scales == 0).any():
        is_zero = per_element(scales == 0, codes.shape)
        codes = torch.where(is_zero, per_element(zeros, codes.shape).to(codes.dtype), codes)
        scales = torch.where(scales == 0, 1, scales)
    if not (codes.isfinite().all() and scales.isfinite().all() and (scales > 0).all()):
        raise _NotImportedError("weights that are not finite, or a scale that is not a positive number")
    k = 1 if codes.ndim == 4 else codes.ndim - 1
    is_grouped = scales.shape[k] > 1 or (codes.ndim == 4 and scales[0].numel() > 1)
    granularity = codes.shape[k] // scales.shape[k] if is_grouped else "channel" if scales.numel() > 1 else "tensor"
    scales = scales.to(torch.promote_types(scales.dtype, torch.float32), copy=True)
    return Quantized(codes, scales, zeros.short(), Scheme(str(fmt), granularity, **scheme))


def _span(granularity: Any) -> tuple[bool, int | None]:
    """Whether an activation's scales go by token, and the size of any groups within a token."""
    name, block = type(granularity).__name__, list(getattr(granularity, "block_size", ()))
    if name == "PerTensor":
        return False, None
    if name == "PerToken" or (name == "PerRow" and granularity.dim == -1):
        return True, None
    if name == "PerBlock" and set(block[:-1]) == {1}:
        return True, block[-1]
    raise _NotImportedError(f"inputs that are scaled {granularity}; scale them by tensor or by token")


def _by_token(dtype: Any, precision: torch.dtype, scale_precision: torch.dtype, eps: float | None) -> TorchaoRule:
    """The asymmetric quantizer of 8da4w and of QAT."""
    least = torch.finfo(precision).smallest_normal if eps is None else eps
    precisions: dict[str, Any] = {"precision": _name(precision), "scale_precision": _name(scale_precision)}
    return TorchaoRule(get_format(_name(dtype)), "asymmetric", *_range(dtype), least, **precisions)


def _static(scale: Tensor, zero: Tensor | None, low: int, high: int) -> Levels:
    if scale.numel() != 1:
        raise _NotImportedError("a static scale for each row of its input; give it one scale, or dynamic ones")
    return Levels(float(scale), 0 if zero is None else int(zero), low, high)


def _int8(weight: Any) -> Quantized:
    inputs: dict[str, Any] = {}
    if (given := weight.act_quant_kwargs) is not None:
        ends, method = (-64, 63) if given.reduce_range else (-128, 127), given.mapping_type.name.lower()
        by_token, group = _span(given.granularity)
        if group or method not in ("symmetric", "asymmetric"):
            raise _NotImportedError(f"inputs with {given.mapping_type} and {given.granularity}, which are not imported")
        rule = TorchaoRule(_INT8, method, *ends, _FLOAT32_EPSILON, precision=_name(weight.dtype))
        is_static = weight.act_quant_scale is not None
        static = _static(weight.act_quant_scale, weight.act_quant_zero_point, *ends) if is_static else None
        inputs = {"inputs": static or rule, "by_token": by_token}
    found = _quantized(weight.qdata, weight.scale, weight.zero_point, "int8", **inputs)
    return found._replace(input_factors=weight.act_pre_scale)


def _intx(weight: Any) -> Quantized:
    given = weight.activation_quantization
    if given is not None and given != "int8_asym_per_token":
        raise _NotImportedError(f"inputs that are quantized by {given}, which is not imported")
    rule = None if given is None else _by_token("int8", weight.dtype, weight.dtype, None)
    return _quantized(weight.qdata, weight.scale, weight.zero_point, weight.target_dtype, inputs=rule)


def _float8_inputs(given: Any, dtype: torch.dtype, precision: torch.dtype) -> dict[str, Any]:
    (by_token, group), fmt = _span(given.granularity), get_format(_name(dtype))
    rule = TorchaoRule(fmt, "float8", 0, 0, given.hp_value_lb, given.hp_value_ub, group, precision=_name(precision))
    return {"inputs": rule, "by_token": by_token}


def _float8(weight: Any) -> Quantized:
    given = weight.act_quant_kwargs
    inputs = {} if given is None else _float8_inputs(given, given.float8_dtype, weight.dtype)
    return _quantized(weight.qdata, weight.scale, None, weight.qdata.dtype, **inputs)


def _mx_format(dtype: Any) -> str:
    element = str(get_format(_name(dtype)))
    if "fnuz" in element:
        raise _NotImportedError(f"MX blocks of {dtype}, which are not imported")
    return f"mx{element}"


def _mx_inputs(dtype: Any, given: Any, precision: torch.dtype) -> TorchaoRule:
    method, fmt = given.scaling_mode.name.lower(), get_format(_mx_format(dtype))
    return TorchaoRule(fmt, method, group=given.block_size, precision=_name(precision))


def _elements(weight: Any, element: Any) -> Tensor:
    """The values of a block tensor's elements. Two fp4 codes share a byte, the first in its low half."""
    codes, fmt = weight.qdata.detach().cpu().view(torch.uint8).numpy(), get_format(_name(element))
    if fmt.bits == 4:
        codes = np.stack([codes & 15, codes >> 4], -1).reshape(weight.shape)
    return torch.from_numpy(fmt.decode(np.arange(1 << fmt.bits)).astype(np.float16)[codes])


def _block_scales(weight: Any) -> Tensor:
    from torchao.prototype.mx_formats.utils import from_blocked

    if weight.ndim != 2 or not weight.qdata.is_contiguous():
        raise _NotImportedError(f"a {type(weight).__name__} that is no plain matrix, which is not imported")
    scales, counts = weight.scale.detach().cpu(), (len(weight), weight.shape[1] // weight.block_size)
    bits = from_blocked(scales.view(torch.uint8), *counts) if weight.is_swizzled_scales else scales.view(torch.uint8)
    return torch.from_numpy(get_format(_name(scales.dtype)).decode(bits.numpy())).reshape(counts)


def _mx(weight: Any, rule: TorchaoRule | None = None) -> Quantized:
    if (given := weight.act_quant_kwargs) is not None:
        rule = _mx_inputs(given.elem_dtype, given, weight.dtype)
    codes, fmt = _elements(weight, weight.elem_dtype), _mx_format(weight.elem_dtype)
    found = _quantized(codes, _block_scales(weight).float(), None, fmt, inputs=rule)
    return found._replace(scheme=found.scheme._replace(granularity=weight.block_size))


def _nvfp4_inputs(is_dynamic: bool, tensor_scale: Tensor | None, precision: torch.dtype) -> dict[str, Any]:
    outer = None if is_dynamic else 1.0 if tensor_scale is None else float(tensor_scale)
    rule = TorchaoRule(get_format("nvfp4"), "nvfp4", group=16, tensor_scale=outer, precision=_name(precision))
    return {"inputs": rule, "by_token": not is_dynamic}


def _nvfp4(weight: Any, **inputs: Any) -> Quantized:
    if (given := weight.act_quant_kwargs) is not None:
        inputs = _nvfp4_inputs(given.use_dynamic_per_tensor_scale, weight.act_per_tensor_scale, weight.dtype)
    scales, outer = _block_scales(weight), 1.0 if weight.per_tensor_scale is None else float(weight.per_tensor_scale)
    found = _quantized(_elements(weight, "fp4_e2m1"), scales * outer, None, "nvfp4", tensor_scale=outer, **inputs)
    return found._replace(scheme=found.scheme._replace(granularity=weight.block_size))


_TENSORS = {
    "Int8Tensor": _int8,
    "IntxUnpackedToInt8Tensor": _intx,
    "Float8Tensor": _float8,
    "MXTensor": _mx,
    "NVFP4Tensor": _nvfp4,
}


def _enabled(layer: Any, name: str) -> Any:
    quantizer = getattr(layer, name, None)
    return quantizer if quantizer is not None and quantizer.enabled else None


def _fake_quantized(layer: Any) -> Quantized | None:
    """A QAT layer's codes at its present weights. None if its quantizers are off."""
    weights, inputs = _enabled(layer, "weight_fake_quantizer"), _enabled(layer, "activation_fake_quantizer")
    if weights is None:
        if inputs is not None:
            raise _NotImportedError("quantized inputs but float weights; give it a weight_config too")
        return None
    found: Quantized = _reader(_WEIGHT_QUANTIZERS, type(weights))(weights, layer.weight.detach())
    if inputs is None:
        return found
    config, precision = inputs.config, layer.weight.dtype
    if type(inputs).__name__ == "Float8FakeQuantizer":
        return found._replace(scheme=found.scheme._replace(**_float8_inputs(config, config.dtype, precision)))
    if not hasattr(config, "is_dynamic") or not config.is_dynamic or _span(config.granularity) != (True, None):
        raise _NotImportedError(f"inputs with {config}; quantize them dynamically, by token")
    if config.is_symmetric:
        raise _NotImportedError("symmetric inputs by token, which torchao does not run; set is_symmetric=False")
    rule = _by_token(config.dtype, precision, config.scale_precision, config.eps)
    return found._replace(scheme=found.scheme._replace(inputs=rule))


def _rounded_to(weight: Tensor, scales: Tensor, zeros: Tensor, dtype: Any) -> Quantized:
    scales, zeros = (x.detach().reshape(len(weight), -1) for x in (scales, zeros))
    steps = (weight * per_element(1.0 / scales, weight.shape)).round()
    return _quantized((steps + per_element(zeros, weight.shape)).clamp(*_range(dtype)), scales, zeros, dtype)


def _intx_weights(quantizer: Any, weight: Tensor) -> Quantized:
    config = quantizer.config
    if config.zero_point_domain.name != "INT":
        raise _NotImportedError(f"weights {_FLOAT_OFFSETS}; train it with ZeroPointDomain.INT")
    if config.range_learning and quantizer.scale is None:
        raise _NotImportedError("ranges to learn, but no scales yet; call initialize_fake_quantizers first")
    # A call stores the scales, so a copy takes it.
    quantizer = copy.copy(quantizer)
    quantizer._parameters = dict(quantizer._parameters)
    values = quantizer.forward(weight)
    return _confirmed(_rounded_to(weight, quantizer.scale, quantizer.zero_point, config.dtype), values)


def _float8_weights(quantizer: Any, weight: Tensor) -> Quantized:
    from torchao.quantization import Float8Tensor
    from torchao.quantization.quantize_.common import KernelPreference

    config = quantizer.config
    bounds = {"hp_value_lb": config.hp_value_lb, "hp_value_ub": config.hp_value_ub}
    kernel = KernelPreference.TORCH
    return _tensor(Float8Tensor.from_hp(weight, config.dtype, config.granularity, kernel_preference=kernel, **bounds))


def _int4_weights(quantizer: Any, weight: Tensor) -> Quantized:
    """Beside float8 inputs, torchao rounds each row to float8, and then each group's largest magnitude becomes 8."""
    from torchao.quantization.qat.fake_quantize_config import Float8FakeQuantizeConfig
    from torchao.quantization.qat.fake_quantizer import Float8FakeQuantizer

    if quantizer.config.activation_dtype != torch.float8_e4m3fn:
        raise _NotImportedError(f"Int4WeightOnlyConfig's weights, {_FLOAT_OFFSETS}; {_USE_INTX}")
    values, weight = quantizer.forward(weight), Float8FakeQuantizer(Float8FakeQuantizeConfig(hp_value_lb=1e-12))(weight)
    scales = (weight.reshape(len(weight), -1, quantizer.config.group_size).abs().amax(-1) / 8).clamp(min=1e-6)
    return _confirmed(_rounded_to(weight, scales, torch.zeros_like(scales), "int4"), values)


_WEIGHT_QUANTIZERS = {
    "IntxFakeQuantizer": _intx_weights,
    "Float8FakeQuantizer": _float8_weights,
    "Int4WeightFakeQuantizer": _int4_weights,
}


def _mx_trained(layer: Any) -> Quantized:
    from torchao.prototype.mx_formats.mx_tensor import MXTensor

    config, inputs, weight = layer.weight_config, layer.activation_config, layer.weight.detach()
    rule = _mx_inputs(inputs.dtype, inputs, weight.dtype)
    return _mx(MXTensor.to_mx(weight, config.dtype, config.block_size, config.scaling_mode), rule)


def _nvfp4_trained(layer: Any) -> Quantized:
    from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale

    weight = layer.weight.detach()
    outer = per_tensor_amax_to_scale(weight.abs().max()) if layer.weight_config.use_per_tensor_scale else None
    inputs = _nvfp4_inputs(layer.activation_config.use_per_tensor_scale, None, weight.dtype)
    return _nvfp4(NVFP4Tensor.to_nvfp4(weight, per_tensor_scale=outer), **inputs)


def _converted_8da4w(layer: Any) -> Quantized:
    rule = _by_token("int8", layer.precision, torch.float32, _FLOAT32_EPSILON)
    return _quantized(layer.weight, layer.scales, layer.zeros, "int4", inputs=rule)


_MODULES = {
    "FakeQuantizedLinear": _fake_quantized,
    "FakeQuantizedEmbedding": _fake_quantized,
    "MXFakeQuantizedLinear": _mx_trained,
    "NVFP4FakeQuantizedLinear": _nvfp4_trained,
    "Int8DynActInt4WeightLinear": _converted_8da4w,
}


class _Codes(nn.Module):
    codes: Tensor
    scales: Tensor
    zero_points: Tensor

    def __init__(self, weights: Quantized) -> None:
        super().__init__()
        for name in ("codes", "scales", "zero_points"):
            self.register_buffer(name, getattr(weights, name))
        self.scheme, self.training = weights.scheme.to_json(), False

    def values(self) -> Tensor:
        values: Tensor = dequantize_blocks(self.codes, self.scales, self.zero_points, self.scheme)
        return values


def make_plain(twin: nn.Module, path: str) -> None:
    """Change a shallow copy of a torchao layer: each quantized tensor becomes a property that dequantizes its codes."""
    weights, members = quantized_weights(twin, path), dict[str, Any]()
    if _torchao_class(twin) is not None:
        members["forward"] = nn.Embedding.forward if isinstance(twin, nn.Embedding) else nn.Linear.forward
        twin._modules.clear()
    for number, (name, own) in enumerate(weights.items()):
        for store in (twin._parameters, twin._buffers):
            store.pop(name, None)
        # `Names` calls a layer after the module that holds a `_packed_weight`.
        holder = f"_packed_weight_{number}"
        twin._modules[holder] = _Codes(own)
        members[name] = property(lambda self, holder=holder: self._modules[holder].values())  # type: ignore[misc]
        if own.input_factors is not None:
            if type(twin).forward is not nn.Linear.forward:
                raise ModelError(f"{path or 'the model'} has input factors from torchao, but is no plain nn.Linear")
            twin._buffers["input_factors"], members["forward"] = own.input_factors, _smoothed_linear
    vars(twin).pop("extra_repr", None)
    base = next(x for x in type(twin).__mro__ if not any(y.__module__.startswith("torchao.") for y in x.__mro__))
    twin.__class__ = type(base.__name__, (base,), members)


def _smoothed_linear(self: Any, input: Tensor) -> Tensor:
    return nn.functional.linear(input * self.input_factors, self.weight, self.bias)
