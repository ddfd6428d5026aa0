"""From a captured model to a program for one accelerator."""

from dataclasses import replace

from hwsim.datapaths import datapath_of
from hwsim.engine.accelerator import Accelerator
from hwsim.engine.backend import backend_named
from hwsim.errors import DataError, SlowPathWarning, warn
from hwsim.frontend.builder import Builder, tensors_to_calibrate
from hwsim.frontend.capture import CALIBRATION_BATCH as CALIBRATION_BATCH
from hwsim.frontend.capture import Capture
from hwsim.frontend.integers.plan import Plan
from hwsim.frontend.isolation import isolated
from hwsim.frontend.lowering import Lowering
from hwsim.frontend.simulation import Simulation
from hwsim.frontend.twin import FloatTwin
from hwsim.graph.cache import with_empty_cache
from hwsim.graph.checks import bias_warnings, check_layer_rules, range_warnings, slow_path_warnings
from hwsim.graph.executor import spec_of
from hwsim.graph.idle_keys import check_keys_act
from hwsim.graph.probes import with_probes
from hwsim.graph.program import Program
from hwsim.spec import Spec


@isolated()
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
    check_keys_act(program)
    return program, builder


def simulation(capture: Capture, chip: Accelerator) -> Simulation:
    program, builder = lowered(capture, chip.spec)
    if not capture.has_data and any(datapath_of(spec_of(program, node)).needs_calibration for node in program.layers):
        raise DataError("calibrated ADCs take their ranges from typical data; pass calibration=, or set adc.range")
    batches = (with_empty_cache(program, batch) for batch in capture.first_batches)
    program = with_probes(program, batches, backend_named("vector"))
    if not program.layers:
        warn("no operation of this model runs on the array")
    for warning in [*bias_warnings(program), *range_warnings(program)]:
        warn(warning)
    for warning in slow_path_warnings(program):
        warn(warning, SlowPathWarning)
    return Simulation(program, chip.kernels, FloatTwin(capture, builder.origins))
