"""From a captured model to a simulation on one accelerator, with the float network beside it for comparison."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch.fx import Node

from hwsim.arith.arrays import Array
from hwsim.datapaths import datapath_of
from hwsim.engine.accelerator import Accelerator
from hwsim.engine.backend import backend_named
from hwsim.errors import DataError, SlowPathWarning, warn
from hwsim.formats import QTensor
from hwsim.frontend.builder import Builder, chain, tensors_to_calibrate
from hwsim.frontend.capture import Capture
from hwsim.frontend.experts import expert_regions
from hwsim.frontend.imported import is_quantized
from hwsim.frontend.integers.plan import NonlinearPlan
from hwsim.frontend.isolation import isolated
from hwsim.frontend.lowering import Lowering
from hwsim.frontend.network import Network
from hwsim.frontend.operators import clamp_bounds
from hwsim.frontend.simulation import Simulation
from hwsim.graph.batches import checked_inputs, split
from hwsim.graph.cache import with_empty_cache
from hwsim.graph.checks import bias_warnings, check_keys_act, check_layer_rules, range_warnings, slow_path_warnings
from hwsim.graph.executor import Event, Executor
from hwsim.graph.probes import with_probes
from hwsim.graph.program import Program, spec_of
from hwsim.spec import Spec


@isolated()
def lowered(capture: Capture, spec: Spec) -> tuple[Program, Builder]:
    network, interface = capture.network, capture.interface
    plan = NonlinearPlan(network, spec)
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


def _rows_in_common(*positions: Array) -> list[list[int]]:
    """Where each of two runs has the tokens that both sent to an expert."""
    first, second = ({tuple(at): row for row, at in enumerate(x.tolist())} for x in positions)
    return [[rows[at] for at in first if at in second] for rows in (first, second)]


@dataclass
class FloatTwin:
    capture: Capture
    origins: dict[str, Node]

    @property
    def network(self) -> Network:
        return self.capture.network

    @isolated()
    def sqnr_db(self, executor: Executor, inputs: Sequence[Array]) -> dict[str, float | None]:
        """10·log10(Σ float² / Σ (simulated − float)²) of each layer's outputs; None where a sum is 0."""
        layers, is_imported = set(self.origins.values()), is_quantized(self.network)
        expected: dict[Node, list[Array]] = defaultdict(list)
        experts, shared = expert_regions(self.network), dict[Node, Any]()
        powers: dict[str, Array] = defaultdict(lambda: np.zeros(2))

        def keep(node: Node, value: Any) -> None:
            if node in layers:
                expected[node].append((value.float() if value.is_floating_point() else value).numpy())

        def compare(event: Event) -> None:
            if event.node.name not in self.origins:
                return
            origin, simulated = self.origins[event.node.name], event.output
            signal = expected[origin].pop(0)
            if event.node.op == "choose_rows":
                shared[origin] = _rows_in_common(signal, simulated.positions)
                return
            if isinstance(simulated, QTensor):
                simulated = simulated.dequantize()
                for bounds in filter(None, map(clamp_bounds, chain(origin))):
                    signal = np.clip(signal, *bounds)
                if is_imported:  # A converter fuses a ReLU into the range of the codes.
                    grid = event.args[2].grid
                    signal = np.clip(signal, *((end - grid.zero_point) * grid.unit for end in (grid.low, grid.high)))
            if origin.args[0] in self.network.constants and min(signal.ndim, simulated.ndim) > 1:
                simulated = simulated.swapaxes(-1, -2)
            if origin in experts:
                in_float, in_program = shared[experts[origin]]
                signal, simulated = signal[in_float], simulated[in_program]
            noise = simulated.reshape(signal.shape) - signal
            powers[event.node.name] += [np.square(x, dtype=np.float64).sum() for x in (signal, noise)]

        specs = executor.program.inputs
        # One sample at a time, since all of its float outputs are held at once.
        for number, (_, batch) in enumerate(split(specs, checked_inputs(specs, inputs), 1)):
            expected.clear()
            self.network.run(batch[: len(self.network.inputs)], keep)
            executor.run_batch(batch, number, 1, compare)
        return {
            name: 10 * math.log10(s / n) if 0 < s < math.inf and 0 < n < math.inf else None
            for name, (s, n) in powers.items()
        }
