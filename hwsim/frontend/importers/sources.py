"""The model as its own framework runs it, which is what a captured graph must equal."""

import platform
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from hwsim.arith.arrays import Array
from hwsim.errors import first_line, ignoring_warnings
from hwsim.frontend.calls import ModelCall, is_tensor, to_torch
from hwsim.frontend.importers.ao.copying import is_converted
from hwsim.frontend.importers.ao.fake import is_fake_quantizer
from hwsim.frontend.modules import Snapshot, in_eval_mode, on_cpu_in_float32, preserved
from hwsim.graph.program import map_leaves

Watcher = Callable[[str, Tensor], None]
"""A callback that gets a module's path, and a tensor that the module's own code has made."""


class NoSourceError(Exception):
    """The framework cannot run this model here."""


class TorchSource:
    name, epsilon = "the model", 0.0

    def __init__(self, model: nn.Module, call: ModelCall, state: Snapshot) -> None:
        self.model, self.call, self.state = model, call, state

    def __call__(self, arrays: Sequence[Array]) -> list[Any]:
        tensors = iter(map(to_torch, arrays))
        args, kwargs = map_leaves(lambda x: next(tensors).to(x.dtype) if is_tensor(x) else x, tuple(self.call))
        with torch.no_grad(), ignoring_warnings():
            return plain_leaves(self.model(*args, **kwargs))

    def watched(self, arrays: Sequence[Array], watch: Watcher) -> None:
        def show(path: str, tree: Any) -> None:
            for x in plain_leaves(tree)[:1]:
                if isinstance(x, Tensor):
                    watch(path, x)

        with ExitStack() as hooks:
            for path, module in self.model.named_modules():
                if path and not isinstance(module, torch.jit.ScriptModule):
                    caller = path.rpartition(".")[0]
                    hooks.enter_context(module.register_forward_pre_hook(partial(lambda p, _, x: show(p, x), caller)))
                    hooks.enter_context(module.register_forward_hook(partial(lambda p, _, x, y: show(p, y), path)))
            self(arrays)


def plain_leaves(tree: Any) -> list[Any]:
    """Copies, with quantized tensors as their values."""

    def is_brevitas(x: Any) -> bool:
        return type(x).__module__.startswith("brevitas.quant_tensor")

    leaves = (x.value if is_brevitas(x) else x for x in pytree.tree_leaves(tree, is_brevitas))
    return [x if not isinstance(x, Tensor) else x.dequantize() if x.is_quantized else x.clone() for x in leaves]


@contextmanager
def run_by_torch(model: nn.Module, call: ModelCall, with_parameters: bool) -> Iterator[TorchSource]:
    """Run the model in eval mode and with its observers off. Whatever the calls change in the model is undone."""
    model = model if any(map(is_converted, model.modules())) else on_cpu_in_float32(model)
    with in_eval_mode(model), preserved(model, with_parameters), ExitStack() as modes:
        modes.enter_context(torch.compiler.set_stance("force_eager"))
        # torch's fused encoder gives zeros for padded tokens, and the model's own code does not.
        modes.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        for quantizer in filter(is_fake_quantizer, model.modules()):
            if not getattr(getattr(quantizer, "activation_post_process", None), "is_dynamic", False):
                for switch in quantizer._buffers.keys() & {"observer_enabled", "static_enabled"}:
                    getattr(quantizer, switch).data.zero_()
        yield TorchSource(model, call, Snapshot(model, with_parameters))


class OnnxSource:
    """ONNX Runtime without its optimizations, so that it runs each node as the graph states it."""

    name, state = "ONNX Runtime", None

    def __init__(self, origin: Any) -> None:
        import onnx

        if find_spec("onnxruntime") is None:
            raise NoSourceError("onnxruntime is not installed")
        try:
            is_loaded = isinstance(origin, onnx.ModelProto)
            self._origin, self._session = origin, _session(origin.SerializeToString() if is_loaded else str(origin))
            graph = (origin if is_loaded else onnx.load(origin, "protobuf", load_external_data=False)).graph
        except Exception as error:  # It lacks QONNX's operators, and some types of the standard ones.
            raise NoSourceError(f"ONNX Runtime does not load it ({first_line(error)})") from error
        if node := next(filter(_departs_from_the_standard, graph.node), None):
            raise NoSourceError(f"ONNX Runtime departs from the standard in this {node.op_type}")
        ports = [x.type.tensor_type.elem_type for x in (*graph.input, *graph.output)]
        casts = [x.i for node in graph.node if node.op_type == "Cast" for x in node.attribute if x.name == "to"]
        types = {*ports, *casts, *(x.data_type for x in graph.initializer)}
        halves = {onnx.TensorProto.FLOAT16: torch.float16, onnx.TensorProto.BFLOAT16: torch.bfloat16}
        self.epsilon = max((torch.finfo(halves[x]).eps for x in types & halves.keys()), default=0.0)
        dtypes = {x.name: onnx.helper.tensor_dtype_to_np_dtype(x.type.tensor_type.elem_type) for x in graph.input}
        self._inputs = [(x.name, dtypes[x.name]) for x in self._session.get_inputs()]

    def _results(self, session: Any, arrays: Sequence[Array]) -> dict[str, Tensor]:
        feed = {name: np.array(x, dtype) for (name, dtype), x in zip(self._inputs, arrays, strict=True)}
        return {port.name: to_torch(x) for port, x in zip(session.get_outputs(), session.run(None, feed), strict=True)}

    def __call__(self, arrays: Sequence[Array]) -> list[Any]:
        return list(self._results(self._session, arrays).values())

    def watched(self, arrays: Sequence[Array], watch: Watcher) -> None:
        import onnx

        from hwsim.frontend.importers.onnx.files import path_of

        is_loaded = isinstance(self._origin, onnx.ModelProto)
        model = onnx.load_from_string(self._origin.SerializeToString()) if is_loaded else onnx.load(self._origin)
        paths = {node.output[0]: path_of(node) for node in model.graph.node if node.op_type != "Constant"}
        del model.graph.output[:]
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in paths)
        for name, x in self._results(_session(model.SerializeToString()), arrays).items():
            watch(paths[name], x)


def _departs_from_the_standard(node: Any) -> bool:
    """ONNX Runtime pads dilated or sparse windows in its own way, and so it casts to integers of under 8 bits."""
    from onnx import TensorProto, helper

    given = {x.name: helper.get_attribute_value(x) for x in node.attribute}
    if node.op_type == "Cast":
        return str(TensorProto.DataType.Name(given["to"])).endswith(("INT4", "INT2"))
    has_gaps = any(x > y for x, y in zip(given.get("strides", ()), given.get("kernel_shape", ()), strict=False))
    return given.get("auto_pad", b"").startswith(b"SAME") and (has_gaps or max(given.get("dilations", [1])) > 1)


def _session(model: str | bytes) -> Any:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.add_session_config_entry("session.x64quantprecision", "1")  # Or pairs of products saturate without VNNI.
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"], enable_fallback=False)


Source = TorchSource | OnnxSource


@contextmanager
def run_by_its_framework(model: nn.Module, call: ModelCall) -> Iterator[Source]:
    """Run the original of an imported model: with ONNX Runtime if it is an ONNX graph, and else with torch."""
    if is_onnx(model):
        yield OnnxSource(model.origin)
        return
    is_x86 = platform.machine().lower() in ("x86_64", "amd64") and torch.backends.quantized.engine != "qnnpack"
    if is_x86 and not torch.cpu._is_vnni_supported() and any(map(is_converted, model.modules())):
        raise NoSourceError("torch's integer kernels saturate on a CPU without VNNI")
    with run_by_torch(model, call, with_parameters=True) as source:
        yield source


def is_onnx(model: nn.Module) -> bool:
    return type(model).__module__.startswith("hwsim.") and getattr(model, "origin", None) is not None
