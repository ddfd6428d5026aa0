"""One model on many specs, with no more exporting, calibrating and lowering than the specs call for."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import torch

from hwsim.arith.modes import Rounding
from hwsim.compiler import compile
from hwsim.compress.registry import method_of
from hwsim.datapaths import datapath_of
from hwsim.engine.accelerator import Accelerator
from hwsim.errors import OperandError, SpecError
from hwsim.explore.pareto import SEEDS
from hwsim.explore.sweep.fingerprint import fingerprint
from hwsim.frontend.capture import Capture
from hwsim.frontend.pipeline import simulation
from hwsim.frontend.simulation import Simulation
from hwsim.graph.program import Program
from hwsim.progress import Progress
from hwsim.spec import Spec, analog

# Keys, or their beginnings, that compiling does not read. `Simulation.on` allows more, but then differs from a new
# compilation: an analog layer's probes, for one, pass through the accumulators of the digital layers before it.
_LABEL_KEYS = ("name", "description", "evidence", "memory.", "array.clock_mhz", "array.batch", "array.vector_lanes")
_ANALOG_KEYS = tuple(f"{section}." for section in analog.SECTIONS)
_DIGITAL_KEYS = (
    *(f"{stage}.{key}" for stage in ("accumulator", "partial") for key in ("bits", "overflow")),
    *(f"array.{key}" for key in ("rows", "cols", "dataflow")),
    "pe.",
)


def _has_independent_samples(program: Program) -> bool:
    """Whether its outputs and their hash are the same at any batch size."""
    return any(x.is_batched for x in program.inputs) and not any(program.output_axes)


class SavedProgram:
    """A model whose codes are fixed."""

    def __init__(self, sim: Simulation, methods: Sequence[str]) -> None:
        if methods:
            raise OperandError("a compiled program keeps its codes; methods need the float model")
        self._sim, self.interface, self.fingerprint = sim, sim.program, fingerprint(sim)
        self.has_independent_samples = _has_independent_samples(sim.program)

    def family(self, spec: Spec) -> str:
        return ""

    def on(self, chip: Accelerator) -> Simulation:
        return self._sim.on(chip).using(chip.kernels)


class Programs:
    """Keeps only the latest program, so ask for the specs of one `family` in a row."""

    def __init__(
        self,
        model: torch.nn.Module,
        calibration: Iterable[Any] | None,
        example: Any,
        methods: Sequence[str],
        progress: Progress,
    ) -> None:
        for name in methods:
            if not isinstance(name, str):
                raise OperandError(
                    "a sweep takes methods by name, such as 'gptq:damp=0.05', since they key its results"
                )
        steps = [method_of(name) for name in methods]
        self._model, self._example, self._methods, self._progress = model, example, list(methods), progress
        self._calibration = None if calibration is None else list(calibration)
        self._capture = Capture(model, self._calibration, example)
        self._latest: tuple[str, Simulation] | None = None
        self.interface = self._capture.interface
        self.has_independent_samples = _has_independent_samples(self._capture.interface)
        # The float model runs in its own types, and methods find pruning masks by their names.
        state = model.state_dict() if isinstance(model, torch.nn.Module) else {}
        # The exported graph, since the same weights may serve another forward().
        self.fingerprint = fingerprint(
            self._capture.network,
            self._capture.interface,
            self._capture.samples,
            {name: getattr(tensor, "dtype", None) for name, tensor in state.items()},
            self._capture.has_data,
            self._capture.keep_batches(),
            steps,
        )

    def family(self, spec: Spec) -> str:
        """A key that is the same for specs that can share a program."""
        has_cells = datapath_of(spec).holds_weights_in_cells or any(
            "array.compute" in dict(rule.settings) for rule in spec.layers
        )
        sections = [("", spec.flat().items()), *spec.layers]
        is_random = any(value == Rounding.STOCHASTIC for _, keys in sections for _, value in keys)
        # A method may read any key of the datapath, and probes pass through the digital layers' random rounding.
        unread = _LABEL_KEYS + (() if self._methods else _ANALOG_KEYS if has_cells else _DIGITAL_KEYS)
        unread += () if has_cells and is_random else SEEDS
        return fingerprint([(name, [x for x in keys if not x[0].startswith(unread)]) for name, keys in sections])

    def on(self, chip: Accelerator) -> Simulation:
        family = self.family(chip.spec)
        if self._latest is not None and self._latest[0] == family:
            with suppress(SpecError):  # The codes do change, as they can with the bias's unit.
                return self._latest[1].on(chip)
        self._latest = family, self._compiled(chip)
        return self._latest[1].using(chip.kernels)

    def _compiled(self, chip: Accelerator) -> Simulation:
        if not self._methods:
            return simulation(self._capture, chip)
        # Methods change the network, and respect the masks of the model itself.
        return compile(
            self._model, chip, self._calibration, example=self._example, methods=self._methods, progress=self._progress
        )
