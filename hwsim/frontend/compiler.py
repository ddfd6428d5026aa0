"""`hwsim.compile`."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, count, islice
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from hwsim.arith.arrays import Array
from hwsim.engine.accelerator import Accelerator, accelerator, backend_named
from hwsim.engine.analog.ranging import needs_ranges
from hwsim.errors import DataError, HwsimError, HwsimWarning, SlowPathWarning, first_line
from hwsim.files import StrPath
from hwsim.frontend.axes import NO_BATCH_NOTE, batch_axes, with_least_lengths
from hwsim.frontend.builder import Builder, tensors_to_calibrate
from hwsim.frontend.calibration import calibrate
from hwsim.frontend.calls import Call, Signature, by_name, flatten_call, is_tensor, to_torch
from hwsim.frontend.export import export, in_exported_batch, prepared
from hwsim.frontend.folding import simplify
from hwsim.frontend.importers import as_module, with_own_quantizers
from hwsim.frontend.lowering import Lowering
from hwsim.frontend.naming import Names
from hwsim.frontend.network import Network
from hwsim.frontend.operators import shape_of
from hwsim.frontend.simulation import Simulation
from hwsim.frontend.support import check_supported
from hwsim.frontend.twin import FloatTwin
from hwsim.graph.batches import checked_inputs, split
from hwsim.graph.checks import bias_warnings, check_layer_rules, range_warnings, slow_path_warnings
from hwsim.graph.executor import spec_of
from hwsim.graph.probes import MOST_BATCHES, with_probes
from hwsim.graph.program import Input, Program, Ref, map_leaves, refs
from hwsim.spec import Spec

# Calibration holds all of a batch's activations in float32.
CALIBRATION_BATCH = 8
_RANGED_ON_THE_EXAMPLE = (
    "calibrated ADCs took their ranges from the example; unless that is typical data, pass calibration="
)


def compile(
    model: torch.nn.Module | ExportedProgram | StrPath,
    chip: Accelerator | StrPath = "int8",
    calibration: Iterable[Any] | None = None,
    *,
    example: Any = None,
) -> Simulation:
    """Map a model to an accelerator. The model, which may also be an ONNX file, is left as it is.

    `calibration` is an iterable of batches, read once: tensors, dicts of keyword inputs, or (input, label)
    pairs. A model that is already quantized, or an accelerator with dynamic scales, needs only an `example`
    input: a tensor, a tuple of positional inputs or a dict.
    """
    chip, (source, stated) = accelerator(chip), as_module(model)
    signature = Signature.of(source)
    calls = iter(()) if calibration is None else signature.calibration_calls(calibration)
    first = next(calls, None)
    if first is None and calibration is not None:
        raise DataError("the calibration data is empty")
    example = stated if example is None and first is None else example
    call = first if example is None else signature.example_call(example)
    if call is None:
        raise DataError("the model needs sample inputs: pass calibration=batches, or example=x if it is quantized")
    with prepared(with_own_quantizers(source, call)) as module:
        call = in_exported_batch(module, call)
        network = Network.of(export(module, call))
        simplify(network)
        check_supported(network)
        program = _interface(module, signature, call, network, chip.spec)

    seen = None
    kept: Iterable[list[Array]] = _calibration_batches(
        network, program.inputs, (flatten_call(program, x) for x in [call])
    )
    if first is not None:
        arrays = (flatten_call(program, each) for each in chain([first], calls))
        batches = _calibration_batches(network, program.inputs, arrays)
        kept = list(islice(batches, MOST_BATCHES))
        seen = calibrate(network, tensors_to_calibrate(network), chain(kept, batches))
    builder = Builder(network, chip.spec, seen)
    batch_sizes = (shape_of(node)[0] for node, x in zip(network.inputs, program.inputs, strict=True) if x.is_batched)
    Lowering(builder, next(batch_sizes, 1)).run()
    outputs = tuple(builder.plain(network.outputs))
    notes, metadata = (*program.notes, *network.notes, *builder.notes), {"calibrated": builder.is_calibrated}
    program = replace(program, nodes=tuple(builder.nodes), outputs=outputs, notes=notes, metadata=metadata)

    check_layer_rules(program)
    program = with_probes(program, kept, backend_named("vector"))
    if first is None and any(needs_ranges(spec_of(program, node)) for node in program.layers):
        program = replace(program, notes=(*program.notes, _RANGED_ON_THE_EXAMPLE))
        warnings.warn(_RANGED_ON_THE_EXAMPLE, HwsimWarning, stacklevel=2)
    if not program.layers:
        warnings.warn("no operation of this model runs on the array", HwsimWarning, stacklevel=2)
    for warning in [*bias_warnings(program), *range_warnings(program)]:
        warnings.warn(warning, HwsimWarning, stacklevel=2)
    for warning in slow_path_warnings(program):
        warnings.warn(warning, SlowPathWarning, stacklevel=2)
    return Simulation(program, chip.kernels, FloatTwin(network, builder.origins))


def _interface(module: torch.nn.Module, signature: Signature, call: Call, network: Network, spec: Spec) -> Program:
    """A program with its inputs and the form of its result, but no nodes yet."""
    positional, numbers = signature.positional_names(len(call.args)), count()
    parameters = map_leaves(lambda x: Ref(next(numbers)) if is_tensor(x) else x, by_name(positional, call))
    required = tuple(name for name, value in parameters.items() if not signature.is_default(name, value))
    no_axes = (None,) * len(network.outputs)
    program = Program(spec, (), (), (), no_axes, parameters, positional, required, network.structure())

    def run_model(arrays: list[Array]) -> list[Any]:
        tensors = iter(map(to_torch, arrays))
        args, kwargs = map_leaves(lambda x: next(tensors).to(x.dtype) if is_tensor(x) else x, tuple(call))
        with torch.no_grad():
            return list(pytree.tree_leaves(module(*args, **kwargs)))

    arrays = [leaf.numpy() for leaf in pytree.tree_leaves(call) if is_tensor(leaf)]
    axes = batch_axes(network, arrays)
    batched, output_axes = axes or ([False] * len(arrays), no_axes)
    inputs = network.input_specs([name for name, tree in parameters.items() for _ in refs(tree)], batched)
    inputs = with_least_lengths(inputs, network, arrays, run_model)
    return replace(program, inputs=inputs, output_axes=output_axes, notes=() if axes else (NO_BATCH_NOTE,))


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
