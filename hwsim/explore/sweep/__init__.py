"""One model on a grid of specs. Each finished point is stored at once, so a killed sweep resumes."""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch

from hwsim import __version__
from hwsim.engine.accelerator import Accelerator, accelerator
from hwsim.errors import DataError, HwsimError, OperandError
from hwsim.explore.costs.profile import Profile
from hwsim.explore.energy import EnergyTable
from hwsim.explore.grid import Grid
from hwsim.explore.pareto import Point, check_costs, default_costs, figure, on_front
from hwsim.explore.shards import check_shards
from hwsim.explore.sizing.samples import points_lost
from hwsim.explore.store import Record, Store, code_hash
from hwsim.explore.sweep.designs import Limit, Prices, check_figures, chosen, simulated_as
from hwsim.explore.sweep.fingerprint import fingerprint
from hwsim.explore.sweep.points import MOST_BYTES_HELD, Bench, failure, held, is_small, run_here, run_on
from hwsim.explore.sweep.programs import Programs, SavedProgram
from hwsim.explore.sweep.results import Sweep
from hwsim.frontend.simulation import Simulation
from hwsim.graph.checks import check_sweep
from hwsim.io import StrPath
from hwsim.models.data import as_dataset
from hwsim.models.metrics import METRICS, Metric, loss_of, metric_of
from hwsim.models.task import Generation, task_for
from hwsim.progress import Progress, silently
from hwsim.spec import Spec

__all__ = ["Sweep", "sweep"]

_Start = tuple[Spec, Mapping[str, Any]]
"""The spec that a point starts from, and its changes to that."""


def sweep(
    model: torch.nn.Module,
    chip: Accelerator | StrPath | None,
    vary: Grid | Mapping[str, Iterable[Any] | str],
    data: Any,
    calibration: Iterable[Any] | None = None,
    *,
    overrides: Mapping[str, Any] | None = None,
    example: Any = None,
    methods: Sequence[str] = (),
    store: StrPath | None = None,
    minimize: Sequence[str] | None = None,
    limits: Sequence[str] = (),
    energy: EnergyTable | None = None,
    liberty: StrPath | None = None,
    metric: Any = None,
    metadata: Mapping[str, Any] | None = None,
    with_float: bool = True,
    batch_size: int = 16,
    scheduler: Any = None,
    shards: int = 1,
    name: str | None = None,
    depends_on: Sequence[StrPath] = (),
    progress: Progress = silently,
) -> Sweep:
    """Evaluate a float model, or a compiled one, on `chip` with every combination of the values in `vary`.

    `chip` None is `int8`, or a compiled model's own; it must be None if `vary` has `hw`, a list of presets and files.
    `overrides` apply together with each point's values.
    The Pareto front weighs `metric` against the costs in `minimize`, among the points that meet `limits`, such as
    `seconds<2ms` and `loss<=1`. `energy` and `liberty` price the designs. `metadata` is added to the program's, for its
    `task` and `tokenizer`. `scheduler` is a Dask address or client, on which each point is cut into `shards`. The
    contents of the files in `depends_on`, such as those that a plug-in reads as it runs, are part of each result's key.
    """
    grid = vary if isinstance(vary, Grid) else Grid(vary)
    check_costs(minimize or (), grid)
    bounds, prices = [*map(Limit.parse, limits)], Prices(energy, liberty)
    if grid.hardware_key and chip is not None:
        raise OperandError(f"{grid.hardware_key} is varied, so chip must be None; add it to the values instead")
    check_shards(shards)
    if shards > 1 and scheduler is None:
        raise OperandError("shards run on a Dask scheduler, and none is named")
    data, metric = (
        as_dataset(data, model.program if isinstance(model, Simulation) else model),
        metric if metric is None else metric_of(metric),
    )
    base = (model.chip if isinstance(model, Simulation) else accelerator("int8")) if chip is None else accelerator(chip)
    splits = (grid.split(settings, base.spec) for settings in grid.points())
    starts = [(spec, dict(overrides or {}) | changes) for spec, changes in splits]
    specs = _specs(starts)
    pes = [name for spec in specs if isinstance(spec, Spec) for name in spec.pe_names]
    if pes and "overflows" in (minimize or ()):
        raise OperandError(f"cannot minimize overflows, since those inside the PE {pes[0]} cannot be seen")
    valid = [spec for spec in specs if isinstance(spec, Spec)]
    wanted = {*(minimize or ()), *(limit.name for limit in bounds)}
    check_figures(wanted, valid, energy, liberty)
    moves = bool(energy or "dram_bits" in wanted or any(x.array.clock_mhz or x.memory.total_kib for x in valid))
    profiled = {"moves": moves, "tokens": moves, "toggles": bool(energy and "toggle" in energy.costs)}
    results = _Results(None if store is None else Store(store))
    with ExitStack() as stack:
        cluster = None
        if scheduler is not None:
            from hwsim.explore.cluster import connected

            cluster = stack.enter_context(connected(scheduler))
            if shards == 1 and not is_small(data):
                raise DataError(
                    f"more than {MOST_BYTES_HELD >> 30} GiB of samples cannot go to each worker; use shards"
                )
        programs: Programs | SavedProgram
        if isinstance(model, Simulation):
            programs, with_float = SavedProgram(model, methods), False
        else:
            programs = Programs(model, calibration, example, methods, progress)
        described = replace(programs.interface, metadata=programs.interface.metadata | dict(metadata or {}))
        bench = Bench(task_for(described, held(data), metric), batch_size, None, profiled)
        if metric is not None and not bench.task.has_targets and not with_float:
            raise OperandError(f"{metric.title} needs the float model here, which this sweep does not run")

        # It compiles, so a sweep whose points are all stored goes without it.
        check_keys = cache(lambda: _check_keys(programs, base.kernels, starts, specs))

        files = [Path(path).expanduser().read_bytes() for path in depends_on]
        versions = __version__, code_hash(), str(torch.__version__)
        task = bench.task
        # The float model's last bits depend on the batch.
        batch_counts = (with_float and not task.has_targets) or not programs.has_independent_samples
        batch = batch_size if batch_counts and not task.takes_one_sample else None
        shared = fingerprint(
            versions,
            programs.fingerprint,
            task.data.batches(1),
            files,
            [task.metric, task.facts, with_float, batch, profiled],
        )
        counts_by_shape, key_of = (
            isinstance(task, Generation) or profiled["toggles"],
            cache(partial(fingerprint, shared)),
        )
        keys = [key_of(simulated_as(x, counts_by_shape) if isinstance(x, Spec) else str(x)) for x in specs]
        missing = results.missing(dict(zip(keys, specs, strict=True)))
        reused = sum(results.is_done(key) for key in keys)
        if missing:
            check_keys()
        jobs = _compiled(programs, missing, base.kernels, results.add)
        if (first := next(jobs, None)) is not None:
            if with_float:
                bench = bench.with_float(model, first[1], progress)
            jobs = chain([first], jobs)
            with progress("Sweeping points", len(missing)) as advance:
                for key, record in run_on(cluster, jobs, bench, shards) if cluster else run_here(jobs, bench):
                    results.add(key, record)
                    advance(1)

    name = name or type(model).__name__
    points = [
        {"settings": settings, "pareto": False, "model": name} | results.costed(key, spec, prices, moves)
        for settings, key, spec in zip(grid.points(), keys, specs, strict=True)
    ]
    costs = list(minimize or default_costs(points, grid))
    # A point's record says how it was scored, which is not the task's metric if that had no value.
    done: Any = next((point for point in points if point["error"] is None), None)
    judged_by = METRICS[done["metric"]] if done and done["metric"] != task.metric.name else task.metric
    in_float = done and done["float"]
    loss = partial(loss_of, judged_by, reference=in_float and in_float["score"])
    _hold_to(bounds, points, judged_by, in_float and in_float["score"], loss)
    for point, is_on_front in zip(points, on_front(points, judged_by.name, costs, loss), strict=True):
        point["pareto"] = is_on_front
    return Sweep(
        name, grid.keys, judged_by, costs, in_float, points, reused, bounds, chosen(points, bounds, minimize or ())
    )


def _hold_to(
    limits: Sequence[Limit],
    points: Sequence[Point],
    metric: Metric,
    in_float: float | None,
    loss: Callable[[float], float],
) -> None:
    """A point's `loss` is in points below float's score, or below the best point's where float has none."""
    done = [point for point in points if point["error"] is None]
    scores = [score for point in done if (score := figure(point, metric.name)) is not None]
    baseline = min(scores, key=loss, default=0) if in_float is None else in_float
    for point in done:
        lost = points_lost(metric, figure(point, metric.name), baseline)
        point["loss"] = lost if math.isfinite(lost) else None
        point["meets_limits"] = all(limit.is_met(point) for limit in limits)


class _Results:
    """The records of one sweep, by key."""

    def __init__(self, store: Store | None) -> None:
        self.store = store
        self.records: dict[str, Record] = {}
        self._profile = cache(lambda key: Profile.model_validate(self.records[key]["profile"]))

    def add(self, key: str, record: Record) -> None:
        self.records[key] = json.loads(json.dumps(record))  # As it would come back from the store.
        if self.store is not None:
            self.store.put(key, record)

    def costed(self, key: str, spec: Spec | HwsimError, prices: Prices, has_tensors: bool) -> Record:
        if isinstance(spec, HwsimError) or not self.is_done(key):
            return self.records[key]
        try:
            return prices.costed(self.records[key], self._profile(key), spec, has_tensors)
        except HwsimError as error:
            return failure(error)

    def is_done(self, key: str) -> bool:
        return key in self.records and self.records[key]["error"] is None

    def missing(self, specs: Mapping[str, Spec | HwsimError]) -> dict[str, Spec]:
        """The points still to run. A stored failure is among them, since its cause may have passed."""
        missing = {}
        for key, spec in specs.items():
            if isinstance(spec, HwsimError):
                self.add(key, failure(spec))
            elif self.store and (record := self.store.get(key)) and record.get("error", "") is None:
                self.records[key] = record
            else:
                missing[key] = spec
        return missing


def _specs(starts: Sequence[_Start]) -> list[Spec | HwsimError]:
    """Each point's spec, or why it has none."""
    specs: list[Spec | HwsimError] = []
    for base, settings in starts:
        try:
            specs.append(base.updated(settings) if settings else base)
        except HwsimError as error:
            specs.append(error)
    if isinstance(first := specs[0], HwsimError) and not any(isinstance(spec, Spec) for spec in specs):
        raise first
    return specs


def _check_keys(
    programs: Programs | SavedProgram, kernels: str, starts: Sequence[_Start], specs: Sequence[Spec | HwsimError]
) -> None:
    valid = [(*start, spec) for start, spec in zip(starts, specs, strict=True) if isinstance(spec, Spec)]
    check_sweep(valid, lambda spec: programs.on(Accelerator(spec, kernels)).program)


def _compiled(
    programs: Programs | SavedProgram, specs: Mapping[str, Spec], kernels: str, add: Callable[[str, Record], None]
) -> Iterator[tuple[str, Simulation]]:
    """Compile the points family by family. One that does not compile is recorded and left out."""
    families: dict[str, list[str]] = {}
    for key, spec in specs.items():
        families.setdefault(programs.family(spec), []).append(key)
    for key in chain.from_iterable(families.values()):
        try:
            sim = programs.on(Accelerator(specs[key], kernels))
        except Exception as error:
            add(key, failure(error))
        else:
            yield key, sim
