"""A program as a torch module."""

import warnings
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from hwsim.arith.arrays import Array
from hwsim.arith.modes import Rounding
from hwsim.engine.accelerator import Accelerator, accelerator
from hwsim.engine.real_plan import slow_path_warning
from hwsim.errors import DataError, ModelError, SlowPathWarning
from hwsim.files import StrPath
from hwsim.frontend.calls import Call, as_keywords, flatten_call, to_torch
from hwsim.graph.checks import check_layer_rules, check_same_codes, slow_path_warnings
from hwsim.graph.executor import Event, Executor, spec_of
from hwsim.graph.program import Place, Program, map_leaves
from hwsim.graph.report import Report, Tally
from hwsim.graph.storage import load_program, save_program
from hwsim.graph.substitutes import Substitutes
from hwsim.graph.trace import Recorder, Trace
from hwsim.spec.analog_refusals import draws_on_each_read
from hwsim.spec.rules import matching

if TYPE_CHECKING:
    from hwsim.frontend.twin import FloatTwin


class Simulation(torch.nn.Module):
    """Takes and returns what the model does. Calls add to the report, and nothing else lasts between them."""

    def __init__(
        self,
        program: Program,
        kernels: str = "vector",
        twin: "FloatTwin | None" = None,
        substitutes: Substitutes | None = None,
    ) -> None:
        super().__init__()
        self.program, self.chip, self._twin = program, Accelerator(program.spec, kernels), twin
        self._executor, self._tally = Executor(program, self.chip.backend, substitutes), Tally(program)
        self.training = False

    def forward(self, *args: Any, first_sample: int = 0, **kwargs: Any) -> Any:
        """`first_sample` is the index of the batch's first sample, which keys stochastic rounding."""
        outputs = self._executor.run(self._inputs(args, kwargs), first_sample, self._tally)
        leaves = [to_torch(x) if isinstance(x, np.ndarray) else x for x in outputs]
        if self._twin is not None:
            return pytree.tree_unflatten(leaves, self._twin.network.output_spec)
        return map_leaves(leaves.__getitem__, self.program.structure)

    def trace(
        self, *args: Any, layers: str | Iterable[str] | None = None, first_sample: int = 0, **kwargs: Any
    ) -> Trace:
        """Operands, accumulators and outputs by name: of everything, or of what the `layers` patterns match."""
        recorder = Recorder(self.program, [layers] if isinstance(layers, str) else layers)
        self._executor.run(self._inputs(args, kwargs), first_sample, recorder)
        return recorder.trace()

    def trace_samples(self, samples: Iterable[tuple[int, Any]], layers: Iterable[str] | None = None) -> Trace:
        """One trace of samples from anywhere in a data set: (index, a batch of one) pairs.

        A batch is a tensor or a dict of keyword inputs. Their lengths may differ if the traced tensors' do not.
        """
        layers = None if layers is None else list(layers)
        recorder = Recorder(self.program, layers)
        traced = set(matching(layers, {x.name: x.kind for x in self.program.nodes if x.place is not Place.LAYOUT}))
        first_seen: dict[str, tuple[int, list[Any]]] = {}

        def watch(event: Event) -> None:
            name, sample = event.node.name, event.step.first_sample
            if name in traced:
                shapes = [getattr(x, "shape", None) for x in (*event.args, event.output)]
                first, expected = first_seen.setdefault(name, (sample, shapes))
                if shapes != expected:
                    raise DataError(
                        f"samples {first} and {sample} differ in length, so {name} has no one tensor for both; "
                        "take one sample at a time, or samples of one length"
                    )
            recorder(event)

        for index, batch in samples:
            self._executor.run(self._inputs((), as_keywords(self.program, batch)), index, watch)
        return recorder.trace()

    @property
    def uses_sample_numbers(self) -> bool:
        """Whether `first_sample` can change a result."""
        return bool(self._executor.substitutes) or any(
            draws_on_each_read(spec)
            or Rounding.STOCHASTIC in (spec.requantize.rounding, spec.partial.rounding, spec.accumulator.rounding)
            for spec in (spec_of(self.program, node) for node in self.program.layers)
        )

    def sqnr(self, *args: Any, **kwargs: Any) -> dict[str, float | None]:
        """Each layer's output against the float model's on these inputs, in dB. The report then shows it."""
        if self._twin is None:
            raise ModelError("SQNR needs the float model, which a saved program does not hold")
        self._tally.sqnr_db = self._twin.sqnr_db(self._executor, self._inputs(args, kwargs))
        return dict(self._tally.sqnr_db)

    def report(self) -> Report:
        """Costs and widths of each layer, with the overflows of all calls since the last `reset`."""
        return self._tally.report()

    def reset(self) -> None:
        self._tally = Tally(self.program)

    def using(self, kernels: str) -> "Simulation":
        """The same program on the `vector`, `portable` or `reference` path. All give the same bits."""
        return Simulation(self.program, kernels, self._twin, self._executor.substitutes)

    def substituting(self, outputs: Substitutes) -> "Simulation":
        """The same program, in which layers give these outputs in place of their own, such as a chip's.

        Each is indexed by sample, and holds integer steps or floats, as a trace does. Masked elements stay simulated.
        """
        return Simulation(self.program, self.chip.kernels, self._twin, outputs)

    def on(self, chip: Accelerator | StrPath | Mapping[str, Any]) -> "Simulation":
        """The same scales and codes on another accelerator, or on this one with overrides. No calibration."""
        spec = self.program.spec.updated(chip) if isinstance(chip, Mapping) else accelerator(chip).spec
        changed = replace(self.program, spec=spec)
        check_layer_rules(changed)
        check_same_codes(self.program, changed)
        overall = slow_path_warning(spec) if isinstance(chip, Mapping) else None
        for warning in filter(None, [overall, *slow_path_warnings(changed)]):
            warnings.warn(warning, SlowPathWarning, stacklevel=2)
        return Simulation(changed, self.chip.kernels, self._twin, self._executor.substitutes)

    def save(self, path: StrPath) -> None:
        save_program(self.program, path)

    def _inputs(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Array]:
        return flatten_call(self.program, Call(args, kwargs))

    def extra_repr(self) -> str:
        return f"{len(self.program.layers)} layers on {self.chip.summary}"

    def __reduce__(self) -> tuple[Any, ...]:
        return Simulation, (self.program, self.chip.kernels, None, self._executor.substitutes)

    def __deepcopy__(self, memo: Any) -> "Simulation":
        return self.using(self.chip.kernels)


def load(path: StrPath, *, kernels: str = "vector") -> Simulation:
    """A program that `Simulation.save` wrote. Structured outputs come back as dicts."""
    return Simulation(load_program(path), kernels)
