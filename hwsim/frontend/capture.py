"""A model as a float network, with its calibration data. Any number of programs can be made from one."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from itertools import chain, count, islice
from typing import Any

import numpy as np
import torch
from torch.fx import Node
from torch.utils import _pytree as pytree

from hwsim.arith.arrays import Array
from hwsim.errors import DataError, HwsimError, ModelError, first_line
from hwsim.frontend import operators as ops
from hwsim.frontend.calibration import Distribution, Ranges
from hwsim.frontend.calls import ModelCall, by_name, flatten_call, is_tensor
from hwsim.frontend.capture_cache import kept
from hwsim.frontend.experts import expand_experts, find_experts, note_routing
from hwsim.frontend.export import ImageSizes, export, in_exported_batch
from hwsim.frontend.folding import simplify
from hwsim.frontend.generative import GenerativeCapture
from hwsim.frontend.imported import add_implied_quantizers
from hwsim.frontend.importers import as_module, with_own_quantizers
from hwsim.frontend.importers.ao.torchao_layers import has_torchao_layers
from hwsim.frontend.importers.sources import NoSourceError, is_onnx, run_by_its_framework, run_by_torch
from hwsim.frontend.isolation import isolated
from hwsim.frontend.kinds import task_of
from hwsim.frontend.modules import prepared, preserved
from hwsim.frontend.network import Evaluator, Names, Network, evaluate, module_path
from hwsim.frontend.operators import kind, shape_of
from hwsim.frontend.roles import absorb_marks
from hwsim.frontend.schemes import absorb_schemes
from hwsim.frontend.self_check import SourceCheck, agree, is_close
from hwsim.frontend.signature import Signature
from hwsim.graph.batches import checked_inputs, split
from hwsim.graph.probes import MOST_BATCHES
from hwsim.graph.program import Axis, Input, Program, Ref, map_leaves, refs
from hwsim.spec import Spec

# Calibration holds all of a batch's activations in float32.
CALIBRATION_BATCH = 8


class Capture:
    @isolated()
    def __init__(
        self, model: Any, calibration: Iterable[Any] | None = None, example: Any = None, builtin: str | None = None
    ) -> None:
        """`builtin` is the name of a built-in model, under which its capture is kept for later runs."""
        source, stated = as_module(model)
        signature = Signature(source)
        calls = iter(()) if calibration is None else signature.calibration_calls(calibration)
        first = next(calls, None)
        if first is None and calibration is not None:
            raise DataError("the calibration data is empty")
        example = stated if example is None and first is None else example
        call = first if example is None else signature.example_call(example)
        if call is None:
            raise DataError("the model needs sample inputs: pass calibration=batches, or example=x if it is quantized")
        with preserved(source):
            imported = with_own_quantizers(source, call)
        with prepared(imported) as module:
            call = in_exported_batch(module, call)
            data: Iterator[ModelCall] = iter([call]) if first is None else chain([first], calls)
            with preserved(module):
                generative = GenerativeCapture(module, signature.positional_names(0), _network, _decoder_interface)
                found, facts, data = generative.run(call, data)
            if found is not None:
                network, interface = found
            else:
                original = source if imported is not source or is_onnx(source) else None
                if has_torchao_layers(source):  # The importer compares its weights, and its inputs round only later.
                    original = None
                data = chain(head := [*islice(data, 2)], data)
                is_imported = imported is not source or getattr(source, "has_fixed_images", False) or is_onnx(source)
                images = ImageSizes.FIXED if is_imported else _image_sizes([call, *head])
                capture = partial(_captured, module, signature, call, original, images)
                network, interface = capture() if builtin is None else kept(builtin, module, call, capture)

        interface = replace(interface, notes=(*interface.notes, *getattr(source, "import_notes", ())))
        interface = replace(interface, metadata=interface.metadata | facts)
        if (task := task_of(source)) is not None:
            interface = replace(interface, metadata=interface.metadata | {"task": task})
        self.network, self.interface, self.has_data = network, interface, first is not None
        arrays = (flatten_call(interface, each) for each in data)
        self._unread = _calibration_batches(network, interface.inputs, arrays)
        self._kept = list(islice(self._unread, MOST_BATCHES))
        self._seen: dict[Node, Distribution] = {}

    @property
    def samples(self) -> int:
        """The batch size of the example."""
        pairs = zip(self.network.inputs, self.interface.inputs, strict=True)
        return next((shape_of(node)[0] for node, x in pairs if x.is_batched), 1)

    @property
    def first_batches(self) -> list[list[Array]]:
        """The first batches of the calibration data, or else the example."""
        return self._kept[:MOST_BATCHES]

    def keep_batches(self) -> list[list[Array]]:
        """Hold the calibration data in memory. Otherwise it can be read only once."""
        self._kept += self._unread
        return self._kept

    def ranges(self, watched: set[Node]) -> Ranges | None:
        return Ranges(self.network, watched, chain(self._kept, self._unread), self._seen) if self.has_data else None

    def copy(self) -> "Capture":
        """A capture whose network can be changed without changing this one's."""
        self.keep_batches()
        twin = copy(self)
        twin.network, new = self.network.copy()
        twin._seen = {new[node]: seen for node, seen in self._seen.items()}
        return twin

    def forget_ranges(self) -> None:
        """Drop the calibrated ranges, after the network has changed."""
        self._seen.clear()


def _image_sizes(calls: Sequence[ModelCall]) -> ImageSizes:
    sizes = {x.shape[2:] for call in calls for x in pytree.tree_leaves(call) if is_tensor(x) and x.ndim == 4}
    return ImageSizes.FREE if len(sizes) > 1 else ImageSizes.FREE_IF_CHEAP


def _network(module: torch.nn.Module, call: ModelCall, images: ImageSizes = ImageSizes.FIXED) -> Network:
    with preserved(module):
        program, odd_lengths, other_sizes = export(module, call, images)
    network = Network.of(program)
    network.odd_lengths, network.other_sizes = odd_lengths, other_sizes
    absorb_schemes(network)
    _check_codes_are_known(network)
    absorb_marks(network)
    expand_experts(network)
    simplify(network)
    find_experts(network)
    add_implied_quantizers(network)
    _check_supported(network)
    note_routing(network, [leaf.numpy() for leaf in pytree.tree_leaves(call) if is_tensor(leaf)])
    return network


def _captured(
    module: torch.nn.Module, signature: Signature, call: ModelCall, original: torch.nn.Module | None, images: ImageSizes
) -> tuple[Network, Program]:
    network = _network(module, call, images)
    return network, _interface(module, signature, call, network, original)


def _decoder_interface(decoder: torch.nn.Module, call: ModelCall, network: Network) -> Program:
    """The decoder's ids, which come last, may be one token long even where the encoder's inputs may not."""
    interface = _interface(decoder, Signature(decoder), call, network)
    *others, ids = interface.inputs
    if others and isinstance(ids.shape[1], Axis) and ids.shape[1].least == 2:
        arrays = [leaf.numpy() for leaf in pytree.tree_leaves(call) if is_tensor(leaf)]
        specs = [replace(x, shape=array.shape) for x, array in zip(others, arrays, strict=False)]
        specs.append(replace(ids, shape=(ids.shape[0], replace(ids.shape[1], least=1))))
        with run_by_torch(decoder, call, network.changes_parameters) as source:
            ids = _with_least_lengths(specs, network, arrays, source)[-1]
    return replace(interface, inputs=(*others, ids))


def _interface(
    module: torch.nn.Module,
    signature: Signature,
    call: ModelCall,
    network: Network,
    original: torch.nn.Module | None = None,
) -> Program:
    """A program with its inputs and the form of its result, but no nodes yet. `original` is what was imported."""
    positional, numbers = signature.positional_names(len(call.args)), count()
    parameters = map_leaves(lambda x: Ref(next(numbers)) if is_tensor(x) else x, by_name(positional, call))
    required = tuple(name for name, value in parameters.items() if not signature.is_default(name, value))
    no_axes = (None,) * len(network.outputs)
    program = Program(Spec(), (), (), (), no_axes, parameters, positional, required, network.structure())
    arrays = [leaf.numpy() for leaf in pytree.tree_leaves(call) if is_tensor(leaf)]
    axes = _batch_axes(network, arrays)
    batched, output_axes = axes or ([False] * len(arrays), no_axes)
    inputs = network.input_specs([name for name, tree in parameters.items() for _ in refs(tree)], batched)
    with run_by_torch(module, call, network.changes_parameters) as source:
        inputs = _with_least_lengths(inputs, network, arrays, source)
    program = replace(program, inputs=inputs, output_axes=output_axes, notes=() if axes else (_NO_BATCH_NOTE,))
    return _checked(program, module, call, network, original)


def _checked(
    interface: Program, module: torch.nn.Module, call: ModelCall, network: Network, original: torch.nn.Module | None
) -> Program:
    """Where the original cannot run, the imported module stands in, and a note says that the import is unchecked."""
    arrays = [x.numpy() for x in pytree.tree_leaves(call) if is_tensor(x)]
    if original is not None:
        try:
            with run_by_its_framework(original, call) as source:
                SourceCheck(source, network, interface, arrays).run()
            return interface
        except NoSourceError as error:
            note = f"the imported graph was not compared with its source, since {error}"
            interface = replace(interface, notes=(*interface.notes, note))
    try:
        with run_by_torch(module, call, network.changes_parameters) as source:
            SourceCheck(source, network, interface, arrays).run()
    except NoSourceError as error:
        raise ModelError(f"the captured graph cannot be checked, since {error}") from error
    return interface


def _calibration_batches(
    network: Network, inputs: Sequence[Input], batches: Iterable[list[Array]]
) -> Iterator[list[Array]]:
    for number, arrays in enumerate(batches):
        try:
            checked = checked_inputs(inputs, arrays)
        except HwsimError as error:
            layer = next(iter(Names(network).layers.values()), None)
            reaches = f", on its way to layer {layer}" if layer and isinstance(error, DataError) else ""
            raise DataError(f"calibration batch {number}: {first_line(error)}{reaches}") from error
        yield from (batch for _, batch in split(inputs, checked, CALIBRATION_BATCH))


def _check_supported(network: Network) -> None:
    known = ops.KNOWN | ops.QUANTIZERS | {"dequantize_per_tensor"}
    for node in network.graph.nodes:
        if node.op == "get_attr":
            raise ModelError("the model has control flow such as torch.cond; compute both sides and use torch.where")
        if node.meta.get("unbacked_bindings"):
            raise ModelError(
                f"{node.target} in {module_path(node) or 'the model'} gives a size or a number that depends on a "
                "tensor's values; replace .item() and boolean indexing with torch.where"
            )
        if kind(node) and kind(node) not in known and "choose_qparams" not in kind(node):
            raise unsupported(node)


def _check_codes_are_known(network: Network) -> None:
    """Folding would turn such weights into floats, and they would be quantized a second time."""
    for node in network.graph.nodes:
        is_quantizer = "quantize" in (name := kind(node)) and "fake" not in name
        if is_quantizer and name not in ops.QUANTIZERS | ops.DEQUANTIZERS | {"quantize_per_channel"}:
            raise ModelError(
                f"{node.target} in {module_path(node) or 'the model'} is a quantizer whose codes hwsim does not "
                "import; quantize by tensor or by channel with PT2E, or compile the float model"
            )


def unsupported(node: Node) -> ModelError:
    where = f"{node.target} in {module_path(node) or 'the model'}"
    if ops.is_unmapped_product(node.target):
        return ModelError(
            f"{where} multiplies and accumulates but cannot be mapped to the array; "
            "write it with linear layers, convolutions or matmul"
        )
    if "batch_norm" in str(node.target):
        return ModelError(f"{where} uses the batch's own statistics; give it running ones and export in eval mode")
    return ModelError(f"{where} is not supported; write it with other operations, or move it out of the model")


_NO_BATCH_NOTE = (
    "the first axis of the inputs does not count independent samples, so each call counts as one sample, "
    "a dynamic scale for a tensor covers the whole call, and results depend on the batch size, as the model's do"
)


def _lengths(value: Any) -> list[str]:
    """A number, or a symbol's name, for each axis."""
    return [str(n) for n in getattr(value.meta.get("val"), "shape", ())] if isinstance(value, Node) else []


def _batch_axes(network: Network, arrays: Sequence[Array]) -> tuple[list[bool], tuple[int | None, ...]] | None:
    """Which inputs have the batch as their first axis, and each output's batch axis. None if there is no batch."""
    first = next((node for node in network.inputs if shape_of(node)), None)
    if first is None:
        return None
    batch = _lengths(first)[0]
    # A mask's first axis has a symbol of its own if the model never compares it with the ids'.
    batched = [
        shape_of(x)[:1] == shape_of(first)[:1] and _lengths(x)[0].isdigit() == batch.isdigit() for x in network.inputs
    ]
    names = {_lengths(node)[0] for node, is_batched in zip(network.inputs, batched, strict=True) if is_batched}
    output_axes = tuple(next((i for i, n in enumerate(_lengths(x)) if n in names), None) for x in network.outputs)
    is_computed = [isinstance(x, Node) and x not in network.constants for x in network.outputs]
    if any(computed and axis is None for computed, axis in zip(is_computed, output_axes, strict=True)):
        return None
    return (batched, output_axes) if _are_independent(network, arrays, batched, output_axes) else None


def _are_independent(
    network: Network, arrays: Sequence[Array], batched: Sequence[bool], output_axes: Sequence[int | None]
) -> bool:
    """Whether a sample gives the same alone as beside another, in the first place and in the last."""
    axis = next(x.shape[0] for x in network.input_specs([""] * len(batched), batched) if x.is_batched)
    least, size = (axis.least, max(axis.least, 2)) if isinstance(axis, Axis) else (axis, axis)
    if size == 1:
        return True
    samples = [_two_samples(x) if is_batched else x for x, is_batched in zip(arrays, batched, strict=True)]

    def run(rows: list[int], evaluator: Evaluator = evaluate) -> list[Any]:
        inputs = [x[rows] if is_batched else x for x, is_batched in zip(samples, batched, strict=True)]
        return network.run(inputs, evaluator=partial(_without_dynamic_scales, evaluator))

    def row(outputs: list[Any], index: int) -> list[Any]:
        return [x.select(axis, index) for x, axis in zip(outputs, output_axes, strict=True) if axis is not None]

    def alone(sample: int, evaluator: Evaluator = evaluate) -> list[Any]:
        return row(run([sample] * least, evaluator), 0)

    try:
        mixed = run([0] + [1] * (size - 1))
        for sample, end in enumerate((0, -1)):
            expected, found = row(mixed, end), alone(sample)
            if all(map(is_close, expected, found)):
                continue
            # Another batch size may flip ties, but copies of the sample in a batch of this size cannot.
            beside_copies = row(run([sample] * size), end)
            if not (all(map(is_close, expected, beside_copies)) and agree(expected, partial(alone, sample), found)):
                return False
    except (RuntimeError, IndexError):
        return False
    return True


def _without_dynamic_scales(evaluator: Evaluator, node: Node, values: Mapping[Node, Any]) -> Any:
    """Skip dynamic quantizers: their scale spans torch's batch, but a program gives each sample its own."""
    scale = node.args[1] if kind(node) in ops.QUANTIZERS | ops.DEQUANTIZERS else None
    is_dynamic = isinstance(scale, Node) and any("choose_qparams" in kind(x) for x in scale.all_input_nodes)
    return values[node.all_input_nodes[0]] if is_dynamic else evaluator(node, values)


def _two_samples(x: Array) -> Array:
    """The example's first sample and a different one, even if the example is all zeros."""
    if x.dtype.kind != "f":
        return np.stack([x[0], x[-1] if len(x) > 1 else np.flip(x[0])])
    noise = np.random.default_rng(0).normal(size=x.shape[1:])
    return np.stack([x[0], x[-1] + noise.astype(x.dtype)])


def _with_least_lengths(
    inputs: Sequence[Input], network: Network, arrays: Sequence[Array], run_model: Callable[[list[Array]], list[Any]]
) -> tuple[Input, ...]:
    """torch exports as if no length were 1, and a model may well branch on that. Allow it if the two agree."""
    free = [[isinstance(n, Axis) and not (i == 0 and x.is_batched) for i, n in enumerate(x.shape)] for x in inputs]
    if not any(map(any, free)):
        return tuple(inputs)
    shortest = [x[tuple(slice(1 if f else None) for f in axes)] for x, axes in zip(arrays, free, strict=True)]
    try:
        run = partial(network.run, shortest, None)
        agrees = agree(run_model(shortest), run, run(evaluate), network.epsilon)
    except Exception:  # The model is the user's code, which may raise anything.
        agrees = False

    if agrees:
        return tuple(inputs)

    def limited(length: int | Axis, is_free: bool) -> int | Axis:
        return replace(length, least=max(length.least, 2)) if is_free and isinstance(length, Axis) else length

    return tuple(replace(x, shape=tuple(map(limited, x.shape, axes))) for x, axes in zip(inputs, free, strict=True))
