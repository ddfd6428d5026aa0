"""`hwsim.compile`."""

import warnings
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch.export import ExportedProgram

from hwsim.engine.accelerator import Accelerator, accelerator, backend_named
from hwsim.engine.analog.ranging import needs_ranges
from hwsim.errors import HwsimWarning, SlowPathWarning
from hwsim.files import StrPath
from hwsim.frontend.builder import Builder, tensors_to_calibrate
from hwsim.frontend.capture import CALIBRATION_BATCH as CALIBRATION_BATCH
from hwsim.frontend.capture import Capture
from hwsim.frontend.integers.plan import Plan
from hwsim.frontend.lowering import Lowering
from hwsim.frontend.simulation import Simulation
from hwsim.frontend.twin import FloatTwin
from hwsim.graph.cache import has_cache, with_empty_cache
from hwsim.graph.checks import bias_warnings, check_layer_rules, range_warnings, slow_path_warnings
from hwsim.graph.executor import spec_of
from hwsim.graph.probes import with_probes
from hwsim.graph.program import Program
from hwsim.spec import Spec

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
    chip = accelerator(chip)
    return simulation(Capture(model, calibration, example), chip)


def lowered(capture: Capture, spec: Spec) -> tuple[Program, Builder]:
    network, interface = capture.network, capture.interface
    plan = Plan(network, spec)
    builder = Builder(network, plan, capture.ranges(tensors_to_calibrate(network, plan)))
    lowering = Lowering(builder, capture.samples)
    lowering.run()
    outputs = tuple(builder.plain(network.outputs))
    notes = (*interface.notes, *network.notes, *builder.notes)
    metadata = interface.metadata | {"calibrated": builder.is_calibrated}
    program = replace(interface, spec=spec, nodes=tuple(builder.nodes), outputs=outputs, notes=notes, metadata=metadata)
    program = lowering.cache.added_to(program)
    check_layer_rules(program)
    return program, builder


def simulation(capture: Capture, chip: Accelerator) -> Simulation:
    program, builder = lowered(capture, chip.spec)
    batches = (with_empty_cache(program, batch) for batch in capture.first_batches)
    program = with_probes(program, batches, backend_named("vector"))
    if not has_cache(program) and any(spec_of(program, node).cache.format for node in program.layers):
        warnings.warn("cache.format does nothing, since this model has no KV cache", HwsimWarning, stacklevel=3)
    if not capture.has_data and any(needs_ranges(spec_of(program, node)) for node in program.layers):
        program = replace(program, notes=(*program.notes, _RANGED_ON_THE_EXAMPLE))
        warnings.warn(_RANGED_ON_THE_EXAMPLE, HwsimWarning, stacklevel=3)
    if not program.layers:
        warnings.warn("no operation of this model runs on the array", HwsimWarning, stacklevel=3)
    for warning in [*bias_warnings(program), *range_warnings(program)]:
        warnings.warn(warning, HwsimWarning, stacklevel=3)
    for warning in slow_path_warnings(program):
        warnings.warn(warning, SlowPathWarning, stacklevel=3)
    return Simulation(program, chip.kernels, FloatTwin(capture.network, builder.origins))
