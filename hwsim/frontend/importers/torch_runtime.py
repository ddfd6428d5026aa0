"""torch as the runtime of models from torch.ao, PT2E, torchao and Brevitas."""

import platform
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import takewhile
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from hwsim.arith.arrays import Array
from hwsim.errors import first_line, ignoring_warnings
from hwsim.frontend.calls import ModelCall, to_torch
from hwsim.frontend.importers.ao.copying import ORIGINAL, is_converted
from hwsim.frontend.importers.ao.fake import is_fake_quantizer
from hwsim.frontend.importers.ao.torchao_layers import has_torchao_layers, is_torchao_layer
from hwsim.frontend.importers.runtime import Runtime, RuntimeLayer, RuntimeResult, RuntimeTensor
from hwsim.frontend.importers.sources import NoSourceError, plain_leaves, run_by_torch
from hwsim.frontend.modules import in_eval_mode, preserved
from hwsim.graph.cache import has_cache
from hwsim.graph.program import Program, Ref, map_leaves

_ENGINES = ("x86", "fbgemm", "qnnpack")
_IN_FLOAT = "torch sums this model's products in float32, so its rounding errors decide the values near a tie"
_OWN_KERNELS = "torch has kernels of its own for vector tails, NCHW tensors and the operations that are no layers"


def torch_runtime(model: nn.Module, program: Program) -> Runtime:
    """The program says how the model is called."""
    (model,) = vars(model).get(ORIGINAL, (model,))
    run = partial(_run, model, program)
    if has_torchao_layers(model):
        dtype = _float_example(model).dtype
        if dtype.itemsize > 2:
            return Runtime("torchao", "int8", run, _IN_FLOAT, ["mxfp8"])
        caveat = (
            f"torch rounds the result of each operation to {str(dtype).removeprefix('torch.')}, and hwsim to float32"
        )
        return Runtime("torchao", "int8", run, caveat, ["mxfp8"], torch.finfo(dtype).eps)
    if not any(map(is_converted, model.modules())) or any(map(_is_reference, model.modules())):
        return Runtime("Brevitas" if any(map(_is_brevitas, model.modules())) else "torch", "fake-quant", run, _IN_FLOAT)
    engine, caveat = torch.backends.quantized.engine, _OWN_KERNELS
    if platform.machine().lower() in ("x86_64", "amd64") and engine != "qnnpack" and not torch.cpu._is_vnni_supported():
        caveat = "on this CPU, which has no VNNI, torch clips each pair of products to 16 bits"
    # Packed weights keep the engine that they were made for, which need not be the present one.
    preset = engine if engine in _ENGINES else "x86"
    return Runtime("torch's quantized kernels", preset, run, caveat, [x for x in _ENGINES if x != preset])


def _is_reference(module: nn.Module) -> bool:
    return ".quantized.reference." in type(module).__module__


def _is_brevitas(module: nn.Module) -> bool:
    return type(module).__module__.startswith("brevitas.")


def _float_example(model: nn.Module) -> Tensor:
    return next((x for x in model.parameters() if x.is_floating_point()), torch.zeros(()))


def _call(program: Program, tensors: Sequence[Tensor]) -> ModelCall:
    named = map_leaves(lambda x: tensors[x.index] if isinstance(x, Ref) else x, program.parameters)
    args = tuple(named.pop(name) for name in takewhile(named.__contains__, program.positional))
    return ModelCall(args, named | ({"use_cache": False} if has_cache(program) else {}))


def _run(model: nn.Module, program: Program, arrays: Sequence[Array]) -> RuntimeResult:
    recorder, tensors = _Recorder(), [to_torch(x) for x in arrays]
    with ExitStack() as stack:
        if has_torchao_layers(model):  # Its kernels depend on the model's float type and device, so both stay.
            like = _float_example(model)
            tensors = [x.to(like.device, like.dtype if x.is_floating_point() else x.dtype) for x in tensors]
            stack.enter_context(in_eval_mode(model))
            stack.enter_context(preserved(model))
        else:
            model = stack.enter_context(run_by_torch(model, _call(program, tensors), with_parameters=False)).model
        for path, module in model.named_modules():
            if (hook := recorder.hook_for(path, module)) is not None:
                stack.enter_context(module.register_forward_hook(partial(hook, path)))
        args, kwargs = _call(program, tensors)
        try:
            with torch.no_grad(), ignoring_warnings(), recorder:
                outputs = plain_leaves(model(*args, **kwargs))
        except Exception as error:  # The model is the user's code, and some of torchao's kernels need a GPU.
            raise NoSourceError(f"torch cannot run the model here ({first_line(error)})") from error
    return RuntimeResult(
        [_array(x) if isinstance(x, Tensor) else x for x in outputs], recorder.tensors, recorder.layers
    )


def _array(x: Tensor) -> Array:
    return np.array((x.detach().float() if x.is_floating_point() else x).cpu().numpy())


class _Recorder(TorchFunctionMode):
    """Keeps the quantized tensors that torch's functions and the hooked modules make."""

    def __init__(self) -> None:
        super().__init__()
        self.tensors: list[RuntimeTensor] = []
        self.layers: list[RuntimeLayer] = []
        self._calls = Counter[str]()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **kwargs or {}), getattr(func, "__name__", "")
        if not isinstance(result, Tensor):
            return result
        if result.is_quantized and result.qscheme() == torch.per_tensor_affine:
            self.tensors.append(RuntimeTensor(name, _array(result.int_repr()), result.q_scale(), result.q_zero_point()))
        elif name.startswith("quantize_per_tensor") and len(args) > 2:
            self.tensors.append(RuntimeTensor(name, _array(result), float(args[1]), int(args[2])))
        elif name == "fake_quantize_per_tensor_affine" and len(args) > 1:
            self._keep_values(name, result, torch.as_tensor(args[1]))
        return result

    def hook_for(self, path: str, module: Any) -> Callable[..., None] | None:
        if is_fake_quantizer(module) and module.fake_quant_enabled[0]:
            return lambda path, module, _, values: self._keep_values(path, values, module.scale)
        if _is_brevitas(module) and path.endswith(".tensor_quant"):
            return lambda path, _, __, result: self._keep_values(path, *result[:2])
        is_dynamic = type(module).__module__ == "torch.ao.nn.quantized.dynamic.modules.linear"
        return self._keep_layer if is_dynamic or (is_torchao_layer(module) and hasattr(module, "bias")) else None

    def _keep_values(self, name: str, values: Tensor, scale: Tensor) -> None:
        if scale.numel() == 1:
            self.tensors.append(RuntimeTensor(name, _array((values / scale.reshape(())).round().long()), float(scale)))

    def _keep_layer(self, path: str, _: nn.Module, args: tuple[Tensor, ...], outputs: Tensor) -> None:
        self._calls[path] += 1
        if args:
            name = path if self._calls[path] == 1 else f"{path}:{self._calls[path]}"
            self.layers.append(RuntimeLayer(name, _array(args[0]), _array(outputs)))
