"""Running a program."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.arith.buffers import aligned, flat, memory_order
from hwsim.arith.floats import look_up
from hwsim.arith.threads import get_threads, over_rows, run_all
from hwsim.engine.accelerator import checked_first_sample
from hwsim.engine.backend import Backend, ReferenceBackend
from hwsim.errors import HwsimError, OperandError, first_line
from hwsim.formats import QTensor
from hwsim.graph import cache, control, elementwise, fixed_point, nonlinear, plain, pooling, tflite
from hwsim.graph.batches import (
    Substitutes,
    checked_inputs,
    checked_substitutes,
    join,
    piece_sizes,
    sample_count,
    split,
    substituted,
)
from hwsim.graph.checks import check_float_steps
from hwsim.graph.layer import run_layer
from hwsim.graph.plain import MOVES
from hwsim.graph.program import Node, Program, Ref, refs, resolver, spec_of
from hwsim.graph.step import Step
from hwsim.spec import Spec

_PIECES_AT_ONCE = 4
"""Python's own steps run on one thread at a time. More threads than this are better spent inside the kernels."""


def _move(move: Callable[..., Array], step: Step, x: QTensor | Array, *arguments: Any) -> QTensor | Array:
    if isinstance(x, QTensor):
        return x.rearranged(lambda stored: move(stored, *arguments))
    return np.asarray(move(x, *arguments))


# Saved programs hold these names and the functions' arguments, so neither may change.
OPS: dict[str, Callable[..., Any]] = {
    "layer": run_layer,
    "weighted_sum": elementwise.weighted_sum,
    "relabel": elementwise.relabel,
    "clamp_codes": elementwise.clamp_codes,
    "concatenate": elementwise.concatenate,
    "quantize": elementwise.quantize,
    "quantize_dynamically": elementwise.quantize_dynamically,
    "dequantize": elementwise.dequantize,
    "encode": elementwise.encode,
    "encode_blocks": elementwise.encode_blocks,
    "decode": elementwise.decode,
    "max_pool": pooling.max_pool,
    "average_pool": pooling.average_pool,
    "adaptive_average_pool": pooling.adaptive_average_pool,
    "reduce_sum": pooling.reduce_sum,
    "activate": nonlinear.activate,
    "look_up": nonlinear.look_up,
    "integer_softmax": nonlinear.softmax,
    "integer_norm": nonlinear.norm,
    "multiply": nonlinear.multiply,
    "add_to_scores": nonlinear.add_to_scores,
    "mask_scores": nonlinear.mask_scores,
    "extreme": elementwise.extreme,
    "select_codes": elementwise.select,
    "choose": elementwise.choose,
    "whole_numbers": elementwise.whole_numbers,
    "plain": plain.plain,
    "scalar": plain.scalar,
    "size": plain.size,
    "require": plain.require,
    "function": plain.function,
    "power": plain.power,
    "softmax": plain.softmax,
    "layer_norm": plain.layer_norm,
    "top_indices": plain.top_indices,
    "integer_kernel": fixed_point.integer_kernel,
    **cache.OPS,
    **control.OPS,
    **tflite.OPS,
    **{name: partial(_move, move) for name, move in MOVES.items()},
}


class Event(NamedTuple):
    """One node has run on a batch, of whose `size` samples the first `samples` are real."""

    node: Node
    step: Step
    args: tuple[Any, ...]
    output: Any
    samples: int
    size: int
    repeated: dict[str, int] | None = None
    """The step's counts for a batch that holds only the last real sample, if repeats of that fill this one."""


class Counting(ABC):
    """A watcher that only adds up. It sees the nodes that counted something, that open a region, and the last.

    A batch may then run in pieces, on several threads and in any order.
    """

    @abstractmethod
    def __call__(self, event: Event) -> None: ...

    @abstractmethod
    def known_bits(self, layer: str) -> int:
        """The widest sum that it has seen in a layer."""

    @abstractmethod
    def saw(self, inputs: Sequence[Array]) -> None:
        """A batch is about to run."""


class _Task(NamedTuple):
    """A node, with all that can be looked up before it runs."""

    node: Node
    spec: Spec
    index: int  # type: ignore[assignment]
    """Of its value."""
    operation: Callable[..., Any]
    arguments: Callable[[list[Any]], tuple[Any, ...]]
    dead: list[int]
    """The values that no later node reads."""
    region: int | None
    """The index of the value that opens its region."""


class Executor:
    def __init__(self, program: Program, backend: Backend, substitutes: Substitutes | None = None) -> None:
        self.program, self.backend, self.substitutes = program, backend, checked_substitutes(program, substitutes)
        check_float_steps(program)
        self._packed: dict[Any, Any] = {}
        takes_no_short_cut = bool(self.substitutes) or isinstance(backend, ReferenceBackend)
        self.tasks, self._blank = _schedule(program, {} if takes_no_short_cut else _short_cuts(program))
        self._piece_sizes = piece_sizes(program)
        openers = [node for node in program.nodes if node.op in control.OPENERS]
        self._has_regions, self._always_watched = bool(openers), {*openers, *program.nodes[-1:]}
        self._samples_stay_apart: bool | None = None
        # A scale for a whole tensor, or a random draw, must not depend on which samples share a batch.
        # A substitute, and the count of an expert's work, need to know which part of a tensor is whose.
        self._one_at_a_time = bool(self.substitutes) or any(
            node.op == "choose_rows"
            or (node.op == "quantize_dynamically" and node.args[2] is None)
            or (node.op == "encode_blocks" and node.args[4] is None)
            or (node.op == "layer" and (spec.rounds_at_random or spec.has_faults_by_sample))
            or (node.op == "layer" and spec.draws_on_each_read and not node.args[2].is_sample_major)
            for node, spec, *_ in self.tasks
        )

    def run(self, inputs: Sequence[Array], first_sample: int, watch: Callable[[Event], None]) -> list[Any]:
        """Return the program's outputs. `watch` sees each node as it finishes."""
        specs, first_sample = self.program.inputs, checked_first_sample(first_sample)
        inputs = checked_inputs(specs, inputs)
        if isinstance(watch, Counting) and self._piece_sizes:
            (least, most), count = self._piece_sizes, sample_count(specs, inputs)
            at_once = min(get_threads(), _PIECES_AT_ONCE)
            size = min(max(-(-count // at_once), least), most)
            if size < count and self._may_split(inputs, first_sample):
                try:
                    return self._run_pieces(inputs, first_sample, watch, size, at_once)
                except HwsimError:  # Its counts and indices are a piece's, so let the whole batch word it.
                    self._run_pieces(inputs, first_sample, lambda event: None, None, 1)
                    raise
        return self._run_pieces(inputs, first_sample, watch, None, 1)

    def also_returning(self, indices: Sequence[int]) -> "Executor":
        """This executor, with these values of the program after its outputs. They are the first piece's."""
        twin, program, kept = copy(self), self.program, set(indices)
        outputs, axes = (*program.outputs, *map(Ref, indices)), (*program.output_axes, *(None for _ in indices))
        twin.program = replace(program, outputs=outputs, output_axes=axes)
        twin.tasks = [task._replace(dead=[i for i in task.dead if i not in kept]) for task in self.tasks]
        return twin

    def skipping(self, indices: Container[int], known: Mapping[int, Any]) -> "Executor":
        """This executor without the nodes of these values. `known` has those of them that other nodes read."""
        twin = copy(self)
        twin.tasks = [task for task in self.tasks if task.index not in indices]
        twin._blank = [known.get(index, x) for index, x in enumerate(self._blank, len(self.program.inputs))]
        return twin

    def values(self, inputs: Sequence[Array]) -> list[Any]:
        """The list that the tasks' arguments come from, before any has run."""
        return [*inputs, *self._blank]

    def _may_split(self, inputs: list[Array], first_sample: int) -> bool:
        """Whether each tensor is twice as large for two samples as for one. The trial also makes the layers' plans.

        Compiling compares only numbers, and so misses a step such as where(x.max() > 1, x / 255, x).
        """

        def sizes(samples: int) -> list[int]:
            shapes: list[Any] = []
            batch = [array[:samples] for array in inputs]
            self.run_batch(batch, first_sample, samples, lambda x: shapes.append(getattr(x.output, "shape", None)))
            return [math.prod(shape) for shape in shapes if shape is not None]

        if self._samples_stay_apart is None:
            with suppress(HwsimError):  # The whole batch then words the error.
                self._samples_stay_apart = [2 * size for size in sizes(1)] == sizes(2)
        return bool(self._samples_stay_apart)

    def _run_pieces(
        self, inputs: list[Array], first_sample: int, watch: Callable[[Event], None], most: int | None, at_once: int
    ) -> list[Any]:
        specs = self.program.inputs
        counts, batches = zip(*split(specs, inputs, 1 if self._one_at_a_time else most), strict=True)

        def run(piece: int) -> list[Any]:
            first, count, batch = first_sample + piece * counts[0], counts[piece], batches[piece]
            is_filled_up = count < sample_count(specs, batch)
            return self.run_batch(
                batch, first, count, self._with_repeats(batch, first, count, watch) if is_filled_up else watch
            )

        by_output = zip(*run_all(run, range(len(counts)), at_once), strict=True)
        return [join(parts, counts, axis) for parts, axis in zip(by_output, self.program.output_axes, strict=True)]

    def _with_repeats(
        self, batch: list[Array], first_sample: int, samples: int, watch: Callable[[Event], None]
    ) -> Callable[[Event], None]:
        """Return a watcher whose events have `repeated`, so that a report can leave the repeats out."""
        if samples == 1:
            return lambda event: watch(event._replace(repeated=event.step.counts()))
        pairs, counts = zip(self.program.inputs, batch, strict=True), dict[str, dict[str, int]]()
        repeats = [x[-1:].repeat(len(x), 0) if spec.is_batched else x for spec, x in pairs]
        last = first_sample + samples - 1
        self.run_batch(repeats, last, 1, lambda x: counts.update({x.step.turn_name: x.step.counts()}))
        return lambda event: watch(event._replace(repeated=counts[event.step.turn_name]))

    @np.errstate(all="ignore")  # Infinities and NaNs are results, as they are in torch.
    def run_batch(
        self, inputs: list[Array], first_sample: int, samples: int, watch: Callable[[Event], None]
    ) -> list[Any]:
        """Run the program once, on checked inputs of a size that it takes."""
        values, size = self.values(inputs), sample_count(self.program.inputs, inputs)
        known_bits = None
        if isinstance(watch, Counting):
            known_bits = watch.known_bits
            watch.saw(inputs)
        new_step = partial(Step, "", self.program.spec, self.backend, first_sample, self._packed, size)
        step, numbers = new_step(), range(first_sample, first_sample + samples)
        tasks = _in_running_order(self.tasks, values) if self._has_regions else self.tasks
        for node, spec, index, operation, arguments, dead, region in tasks:
            step.name, step.spec, args = node.name, spec, arguments(values)
            step.region = None if region is None else values[region]
            if known_bits and operation is run_layer:
                step.known_bits = known_bits(node.name)
            try:
                output = operation(step, *args)
                if self.substitutes and step.turn_name in self.substitutes:
                    output = substituted(output, self.substitutes[step.turn_name], numbers, size)
            except HwsimError as error:
                raise type(error)(f"{node.name}: {error}") from error
            except (ValueError, IndexError) as error:
                raise OperandError(f"{node.name} cannot take these inputs: {first_line(error)}") from error
            values[index] = output
            if step.result or step.clipped or not known_bits or node in self._always_watched:
                watch(Event(node, step, args[: len(node.args)], output, samples, size))
                step = new_step()  # The watcher may keep the last one.
            for unread in dead:
                values[unread] = None
        return [values[x.index] if isinstance(x, Ref) else x for x in self.program.outputs]


def _in_running_order(tasks: list[_Task], values: list[Any]) -> Iterator[_Task]:
    """Skip the experts that got no rows, and repeat each loop. The caller puts each task's result into `values`."""
    place = loop_start = 0
    while place < len(tasks):
        task, place = tasks[place], place + 1
        if task.region is not None and values[task.region].is_idle:
            for unread in task.dead:
                values[unread] = None
            continue
        yield task
        if task.node.op == "begin_loop":
            loop_start = place
        elif task.region is not None and task.node.op == "end_loop" and values[task.index].goes_on:
            values[task.region], place = values[task.index], loop_start


_ShortCuts = dict[Node, tuple[Callable[..., Any], Ref]]
"""Quicker ways to the same bits. Each operation takes its node's arguments, and then an earlier value."""


def _schedule(program: Program, short_cuts: _ShortCuts) -> tuple[list[_Task], list[Any]]:
    """The tasks, and the list that follows a call's inputs: room for each node's value, and then the constants."""
    tasks, constants, last_reader = [], dict[Any, tuple[int, Any]](), dict[int, _Task]()
    regions, read = control.regions(program), list[Ref]()
    for index, node in enumerate(program.nodes, len(program.inputs)):
        operation, *earlier = short_cuts.get(node, [OPS[node.op]])
        args, region = (*node.args, *earlier), regions.get(node)
        spec, opened_by = spec_of(program, node), None if region is None else region.index
        tasks.append(task := _Task(node, spec, index, operation, resolver(args, constants), [], opened_by))
        read += refs((args, region))
        if region is None or control.opener_of(program, region).op != "begin_loop":  # Or later turns read them again.
            last_reader |= {ref.index: task for ref in read}
            read = []
    for index in last_reader.keys() - {ref.index for ref in refs(program.outputs)}:
        last_reader[index].dead.append(index)
    return tasks, [None] * len(tasks) + [item for _, item in reversed(constants.values())]


def _short_cuts(program: Program) -> _ShortCuts:
    found: _ShortCuts = {}
    readers: dict[Ref, tuple[Node, Ref]] = {}
    codes_behind: dict[Ref, Ref] = {}
    for index, node in enumerate(program.nodes, len(program.inputs)):
        match node.op, node.args:
            case "dequantize", [Ref() as codes]:
                codes_behind[Ref(index)] = codes
            case "function", [_, Ref() as x] if x in codes_behind:
                found[node] = _tabulated, codes_behind[x]
            case "quantize_dynamically", [Ref() as x, *_]:
                first, value = readers.setdefault(x, (node, Ref(index)))
                if first is not node and first.args == node.args:
                    found[node] = _repeated, value
    return found


def _repeated(step: Step, *arguments: Any) -> Any:
    """Layers that read the same tensor each have a node that quantizes it."""
    return arguments[-1]


def _tabulated(step: Step, name: str, x: Array, codes: QTensor) -> Array:
    """Apply a float function to x, the dequantized codes, by working it out once for each code."""
    dtype = codes.stored.dtype
    if dtype.itemsize > 2:
        return plain.function(step, name, x)

    def table() -> Array:
        every_code = np.arange(1 << 8 * dtype.itemsize, dtype=f"u{dtype.itemsize}").view(dtype)
        return plain.function(step, name, elementwise.dequantize(step, codes.rearranged(lambda _: every_code)))

    results = step.kept((dtype, elementwise.unit_of(codes), codes.zero_point.item()), table)
    order, back = memory_order(codes.stored)
    in_order = codes.stored.transpose(order)
    places, out = flat(in_order).view(f"u{dtype.itemsize}"), aligned(x.size, np.float32)
    over_rows(lambda first, end: look_up(results, places[first:end], out[first:end]), x.size, 1)
    return out.reshape(in_order.shape).transpose(back)
