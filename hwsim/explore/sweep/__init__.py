"""One model on a grid of specs. Each finished point is stored at once, so a killed sweep resumes."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from itertools import chain, islice
from pathlib import Path
from typing import Any

import torch

from hwsim import __version__
from hwsim.engine.accelerator import Accelerator, accelerator
from hwsim.errors import DataError, HwsimError, OperandError
from hwsim.explore.grid import Grid
from hwsim.explore.pareto import check_costs, default_costs, on_front
from hwsim.explore.shards import check_shards
from hwsim.explore.store import Record, Store, code_hash
from hwsim.explore.sweep.fingerprint import fingerprint
from hwsim.explore.sweep.points import MOST_BYTES_HELD, Bench, failure, held, is_small, run_here, run_on
from hwsim.explore.sweep.programs import Programs, SavedProgram
from hwsim.explore.sweep.results import Sweep
from hwsim.frontend.simulation import Simulation
from hwsim.graph.checks import check_sweep
from hwsim.io import StrPath
from hwsim.models.dataset import Dataset
from hwsim.models.evaluate import with_metric
from hwsim.progress import Progress, silently
from hwsim.spec import Spec

__all__ = ["Sweep", "sweep"]

_Start = tuple[Spec, Mapping[str, Any]]
"""The spec that a point starts from, and its changes to that."""


def sweep(
    model: torch.nn.Module,
    chip: Accelerator | StrPath | None,
    vary: Grid | Mapping[str, Iterable[Any] | str],
    data: Dataset,
    calibration: Iterable[Any] | None = None,
    *,
    overrides: Mapping[str, Any] | None = None,
    example: Any = None,
    methods: Sequence[str] = (),
    store: StrPath | None = None,
    minimize: Sequence[str] | None = None,
    metric: str | None = None,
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
    The Pareto front weighs `metric` (top1, agreement or sqnr) against the costs in `minimize`. `scheduler` is a Dask
    address or client, on which each point is cut into `shards`. The contents of the files in `depends_on`, such as
    those that a plug-in reads as it runs, are part of each result's key.
    """
    grid = vary if isinstance(vary, Grid) else Grid(vary)
    check_costs(minimize or (), grid)
    if grid.hardware_key and chip is not None:
        raise OperandError(f"{grid.hardware_key} is varied, so chip must be None; add it to the values instead")
    check_shards(shards)
    if shards > 1 and scheduler is None:
        raise OperandError("shards run on a Dask scheduler, and none is named")
    if not isinstance(data, Dataset):
        raise DataError(f"a sweep takes a Dataset, as from Dataset.from_arrays, not a {type(data).__name__}")
    data, judged_by = with_metric(data, metric, "sqnr")
    base = (model.chip if isinstance(model, Simulation) else accelerator("int8")) if chip is None else accelerator(chip)
    splits = (grid.split(settings, base.spec) for settings in grid.points())
    starts = [(spec, dict(overrides or {}) | changes) for spec, changes in splits]
    specs = _specs(starts)
    pes = [name for spec in specs if isinstance(spec, Spec) for name in spec.pe_names]
    if pes and "overflows" in (minimize or ()):
        raise OperandError(f"cannot minimize overflows, since those inside the PE {pes[0]} cannot be seen")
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
        bench = Bench(held(data), batch_size, "eos" in programs.metadata, metric=judged_by)
        if shards > 1 and bench.is_language:
            raise OperandError("a language model's perplexity cannot be cut into shards; its points run whole")
        if metric is not None and bench.is_language:
            raise OperandError("a language model is judged by its perplexity, and takes no other metric")
        if metric is not None and judged_by != "top1" and not with_float:
            raise OperandError(f"the metric {judged_by} needs the float model, which this sweep does not run")

        # It compiles, so a sweep whose points are all stored goes without it.
        check_keys = cache(lambda: _check_keys(programs, base.kernels, starts, specs))

        files = [Path(path).expanduser().read_bytes() for path in depends_on]
        versions = __version__, code_hash(), str(torch.__version__)
        shared = fingerprint(versions, programs.fingerprint, bench.data.batches(1), files)
        float_key = fingerprint(shared, None if bench.is_language else batch_size)
        if with_float and results.store is not None:
            bench = replace(bench, float_record=results.store.get("float", float_key))
        if with_float and bench.float_record is None:
            check_keys()
            valid = {str(number): spec for number, spec in enumerate(specs) if isinstance(spec, Spec)}
            for _, sim in islice(_compiled(programs, valid, base.kernels, lambda *_: None), 1):
                bench = bench.with_float(model, sim, progress)
            if results.store is not None and bench.float_record is not None:
                results.store.put("float", float_key, bench.float_record)

        shared = fingerprint(shared, bench.key(programs.has_independent_samples))
        keys = [fingerprint(shared, x if isinstance(x, Spec) else str(x)) for x in specs]
        missing = results.missing(dict(zip(keys, specs, strict=True)))
        reused = sum(results.is_done(key) for key in keys)
        if missing:
            check_keys()
        jobs = _compiled(programs, missing, base.kernels, results.add)
        if (first := next(jobs, None)) is not None:
            if bench.needs_float_outputs and bench.float_outputs is None:
                bench = bench.with_float(model, first[1], progress)
            jobs = chain([first], jobs)
            with progress("Sweeping points", len(missing)) as advance:
                for key, record in run_on(cluster, jobs, bench, shards) if cluster else run_here(jobs, bench):
                    results.add(key, record)
                    advance(1)

    name = name or type(model).__name__
    points = [
        {"settings": settings, "pareto": False, "model": name} | results.records[key]
        for settings, key in zip(grid.points(), keys, strict=True)
    ]
    costs = list(minimize or default_costs(points, grid))
    for point, is_on_front in zip(points, on_front(points, bench.accuracy, costs), strict=True):
        point["pareto"] = is_on_front
    return Sweep(name, grid.keys, [bench.accuracy, *costs], bench.float_score, points, reused)


class _Results:
    """The records of one sweep, by key."""

    def __init__(self, store: Store | None) -> None:
        self.store = store
        self.records: dict[str, Record] = {}

    def add(self, key: str, record: Record) -> None:
        self.records[key] = json.loads(json.dumps(record))  # As it would come back from the store.
        if self.store is not None:
            self.store.put("point", key, record)

    def is_done(self, key: str) -> bool:
        return key in self.records and self.records[key]["error"] is None

    def missing(self, specs: Mapping[str, Spec | HwsimError]) -> dict[str, Spec]:
        """The points still to run. A stored failure is among them, since its cause may have passed."""
        missing = {}
        for key, spec in specs.items():
            if isinstance(spec, HwsimError):
                self.add(key, failure(spec))
            elif self.store and (record := self.store.get("point", key)) and record.get("error", "") is None:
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
