"""What one sample makes the hardware compute and move, whatever the array's shape and the memory's size.

A stage is a layer with the steps beside the array that follow it. What stays within a stage streams from one step to
the next, and takes no memory. A profile is plain data, so a sweep can store one and cost many designs from it.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np
from pydantic import BaseModel

from hwsim.arith.arrays import Array
from hwsim.datapaths import datapath_of
from hwsim.datapaths.timing import Gemm, Savings
from hwsim.engine.sparse import SparseWeights
from hwsim.explore.costs.toggles import toggles_per_step
from hwsim.formats import QTensor
from hwsim.formats.spans import element_of
from hwsim.frontend.decoding import KVCache, Stepper, encoder_rows
from hwsim.frontend.simulation import Simulation
from hwsim.graph.cache import has_cache, is_encoder_decoder, own_inputs, with_empty_cache
from hwsim.graph.executor import Event
from hwsim.graph.program import Axis, Node, Place, Program, Ref, leaves, refs, spec_of
from hwsim.graph.report import Product, Tally
from hwsim.graph.trace import Recorder
from hwsim.spec import Spec
from hwsim.spec.faults import Site


class Tensor(BaseModel):
    """An activation that lasts from one stage to another."""

    bits: float
    first: int | None
    """The stage that makes it. None for the model's inputs and the cache, which lie in DRAM."""
    last: int = -1
    is_output: bool = False


class Read(BaseModel):
    bits: float = 0
    tensors: list[int] = []
    """Those that it is a view of. Fixed weights have none."""


class Stage(BaseModel):
    name: str
    kind: str
    products: list[tuple[Gemm, Fraction, int, int]]
    """Each with how often one sample runs it, and the MACs and cycles that a sparse array saves on each run."""
    stored_bits: int
    check_bits: int
    row_bits: float
    weight_bits: float
    """Bits for each row of a product's left operand and each value of its right one, with their scales and indices."""
    outputs: int = 1
    """Of the run that the counts below are from."""
    image_width: int = 1
    halo_bits: float = 0
    left: Read = Read()
    right: Read = Read()
    others: list[Read] = []
    """What the steps after the layer read, such as a residual."""
    cache_bits: float = 0
    """What they add to the KV cache."""
    vector_elements: float = 0
    toggles_per_step: float | None = None

    @property
    def work(self) -> list[Product]:
        return [Product(gemm, runs, Savings(macs, cycles)) for gemm, runs, macs, cycles in self.products]


class Profile(BaseModel):
    stages: list[Stage]
    tensors: list[Tensor] = []
    prompt_tokens: int | None = None
    first_token: "Profile | None" = None
    next_token: "Profile | None" = None
    """For a language model: the prefill of the sample, and one step of decoding after it."""


def profile_of(sim: Simulation, *, moves: bool = True, toggles: bool = False, tokens: bool = False) -> Profile:
    """Of the longest sample that has run, or else of the example. `moves` runs it once more, for its tensors' sizes."""
    program = sim.program
    stages = {node: _stage(program, node, sim.tally) for node in program.layers}
    if not (moves and stages):
        return Profile(stages=list(stages.values()))
    own = _first_sample(sim, stages.values())
    events = list[Event]()
    sim.executor.run_batch(with_empty_cache(program, own), 0, 1, events.append)
    profile = _Walk(program, stages, events).profile()
    for event in events if toggles else ():
        if (stage := stages.get(event.node)) and event.step.spec.pe.netlist and stage.toggles_per_step is None:
            (recorder := Recorder(program, None))(event)
            stage.toggles_per_step = toggles_per_step(recorder.trace().layers[0])
    return _with_tokens(profile, sim, own) if tokens and has_cache(program) else profile


def _first_sample(sim: Simulation, stages: Iterable[Stage]) -> list[Array]:
    """The model's own inputs. Before any run, they are ones, as long as the example was."""
    specs = sim.program.inputs[: own_inputs(sim.program)]
    if (seen := sim.tally.longest) is not None:
        return seen

    def ones(length: int) -> list[Array]:
        def size(axis: int | Axis, is_batch: bool) -> int:
            return (
                axis if isinstance(axis, int) else min(max(1 if is_batch else length, axis.least), axis.most or 1 << 62)
            )

        return [np.ones([size(n, x.is_batched and not i) for i, n in enumerate(x.shape)], x.dtype) for x in specs]

    least = max((n.least for x in specs for n in x.shape[x.is_batched :] if isinstance(n, Axis)), default=None)
    if least is None:
        return ones(1)
    tally, least = Tally(sim.program), max(least, 2)
    sim.executor.run_batch(with_empty_cache(sim.program, ones(least)), 0, 1, tally)
    rows, tried = (
        sum(x.runs * x.gemm.m for x in work) for work in (next(iter(stages)).work, tally.work(sim.program.layers[0]))
    )
    return ones(round(least * rows / (tried or 1)))


def _with_tokens(profile: Profile, sim: Simulation, own: Sequence[Array]) -> Profile:
    program, stepper = sim.program, Stepper(sim.executor)
    named = {spec.name: x[:1] for spec, x in zip(program.inputs, own, strict=False)}
    ids, cache = named[stepper.ids_name][:, : (stepper.context or 1 << 62) - 1], KVCache()
    length = ids.shape[1]
    if is_encoder_decoder(program):
        [source] = encoder_rows({name: x for name, x in named.items() if not name.startswith("decoder_")})
        ids, cache, length = ids[:, :1], KVCache(source=source), 1
    phases = []
    for given in (ids, ids[:, -1:]):
        tally, events = Tally(program), list[Event]()
        _, cache = stepper.step(given, cache, 1, 0, _both(tally, events.append))
        ran = {event.node: _stage(program, event.node, tally) for event in events if event.node.place is Place.ARRAY}
        phases.append(_Walk(program, ran, events).profile())
    return profile.model_copy(update={"prompt_tokens": length, "first_token": phases[0], "next_token": phases[1]})


def _both(*watchers: Callable[[Event], None]) -> Callable[[Event], None]:
    def watch(event: Event) -> None:
        for watcher in watchers:
            watcher(event)

    return watch


def _stage(program: Program, node: Node, tally: Tally) -> Stage:
    spec, (_, b, layer) = spec_of(program, node), node.args
    stored, check, weight_bits = 0, 0, float(spec.weights.number_format.bits)
    if isinstance(b, QTensor):
        size = max(b.stored.size, 1)
        check = spec.protection.overhead_bits(Site.WEIGHT_MEMORY, element_of(b.format).bits, size)
        stored = round(b.bits_per_value * b.stored.size) + check
        bias = 0 if layer.bias is None else layer.bias.size * min(spec.accumulator.bits, spec.bias.bits)
        stays = datapath_of(spec).holds_weights_in_cells and spec.macro.count is None
        weight_bits = 0 if stays else (stored - _bits_left_out(spec, b, node) + bias) / size
    return Stage(
        name=node.name,
        kind=node.typed_kind,
        products=[(x.gemm, x.runs, x.saved.macs, x.saved.cycles) for x in tally.work(node)],
        stored_bits=0 if layer.weights_of else stored,
        check_bits=0 if layer.weights_of else check,
        row_bits=layer.gemm.k * spec.inputs.number_format.bits,
        weight_bits=weight_bits,
    )


def _bits_left_out(spec: Spec, b: QTensor, node: Node) -> float:
    """N:M weights keep an index beside each value. Other sparse ones keep a bit for each place, if that is less."""
    if not spec.sparsity.is_on:
        return 0
    bits, size, layer = element_of(b.format).bits, b.stored.size, node.args[2]
    if pattern := SparseWeights(spec, b, layer.window, layer.groups).pattern:
        return size * (bits - pattern.kept / pattern.group * (bits + (pattern.group - 1).bit_length()))
    zeros = size - int(np.count_nonzero(datapath_of(spec).nonzero(b, "weights")))
    return max(zeros * bits - size, 0) * spec.sparsity.skips_weights


class _Walk:
    """Follows one run's tensors from stage to stage. A loop counts its first turn's tensors, and all turns' work."""

    def __init__(self, program: Program, stages: dict[Node, Stage], events: Sequence[Event]) -> None:
        self.program, self.stages, self.tensors = program, stages, list[Tensor]()
        self._numbers = {node: number for number, node in enumerate(stages)}
        self._views: dict[int, list[int]] = {}
        """For each value of the program, the tensors that it is a view of."""
        self._cached, self._now, self._samples = set[int](), -1, events[0].size
        indices = {node: index for index, node in enumerate(program.nodes, len(program.inputs))}
        turns = {node: max(sum(x.runs for x in stage.work), 1) for node, stage in stages.items()}
        layer, made = next(iter(stages)), dict[int, int]()
        for event in events:
            layer = event.node if event.node in stages else layer
            if event.node.place not in (Place.ARRAY, Place.LAYOUT) and id(event.output) not in made:
                sizes = (math.prod(x.shape) for x in leaves((event.args, event.output)) if _is_tensor(x))
                stages[layer].vector_elements += max(sizes, default=0) / self._samples / float(turns[layer])
            if (index := indices[event.node]) not in self._views:
                # Layers that quantize the same tensor alike share the result.
                self._views[index] = (
                    self._views[made[id(event.output)]] if id(event.output) in made else self._after(event)
                )
            made.setdefault(id(event.output), index)
        for ref in refs(program.outputs[:1] if has_cache(program) else program.outputs):
            for number in self._views.get(ref.index, ()):
                self.tensors[number].is_output = True

    def profile(self) -> Profile:
        return Profile(stages=list(self.stages.values()), tensors=self.tensors)

    def _bits(self, x: QTensor | Array, memory: Site = Site.ACTIVATION_MEMORY) -> float:
        size, width = math.prod(x.shape), element_of(x.format).bits if isinstance(x, QTensor) else 8 * x.itemsize
        # One scale for a whole tensor is a setting of the hardware.
        each = x.bits_per_value if isinstance(x, QTensor) and x.scale.size > self._samples else width
        return (size * each + self.program.spec.protection.overhead_bits(memory, width, size)) / self._samples

    def _new(self, x: QTensor | Array, first: int | None, memory: Site = Site.ACTIVATION_MEMORY) -> list[int]:
        self.tensors.append(Tensor(bits=self._bits(x, memory), first=first))
        return [len(self.tensors) - 1]

    def _view(self, ref: Ref, x: QTensor | Array) -> list[int]:
        if ref.index not in self._views:  # An input, or what an encoder has left.
            self._views[ref.index] = self._new(x, None)
        return self._views[ref.index]

    def _read(self, ref: Ref, x: QTensor | Array) -> Read:
        """A view that repeats its tensor, as shared attention heads do, reads that once."""
        tensors = [number for number in self._view(ref, x) if self.tensors[number].first != self._now]
        for number in tensors:
            self.tensors[number].last = self._now
        return Read(bits=min(self._bits(x), sum(self.tensors[number].bits for number in tensors)), tensors=tensors)

    def _after(self, event: Event) -> list[int]:
        node, out = event.node, event.output
        pairs = zip(leaves(node.args), leaves(event.args), strict=False)
        sources = [(ref, x) for ref, x in pairs if isinstance(ref, Ref) and _is_tensor(x)]
        if node.place is Place.ARRAY:
            self._begin(event)
            return self._new(out, self._now)
        stage = list(self.stages.values())[max(self._now, 0)]
        if node.op == "extend_cache":
            stage.cache_bits += self._bits(event.args[0], Site.KV_MEMORY)
            self._cached.update(whole := self._new(out, None, Site.KV_MEMORY))
            return whole
        if not _is_tensor(out):
            return []
        viewed = sorted({number for source in sources for number in self._view(*source)})
        if node.place is Place.LAYOUT or (viewed and self._cached.issuperset(viewed)):
            return viewed  # The cache's codes are converted on their way to the array.
        if self._now < 0:  # The host has prepared it.
            return self._new(out, None)
        stage.others = [*stage.others, *(read for source in sources if (read := self._read(*source)).tensors)]
        return self._new(out, self._now)

    def _begin(self, event: Event) -> None:
        stage, self._now = self.stages[event.node], self._numbers[event.node]
        (a, b, layer), result = event.args, event.step.result
        assert result is not None
        gemm = result.gemm.per_sample(event.size, result.is_convolution)
        stage.outputs, left, right = max(gemm.count * gemm.m * gemm.n, 1), *event.node.args[:2]
        stage.left = self._read(left, a) if isinstance(left, Ref) else Read(bits=self._bits(a))
        if isinstance(right, Ref):
            stage.right = self._read(right, b)
            stage.weight_bits = stage.right.bits / max(gemm.count * gemm.k * gemm.n, 1)
        bits = stage.left.bits
        if (window := layer.window) is not None:
            outputs, spans = result.shape[2:], [window.span(axis) for axis in (0, 1)]
            for axis in (0, 1):  # A window that is smaller than its stride leaves pixels unread.
                bits *= min(outputs[axis] * spans[axis] / a.shape[2 + axis], 1)
            cut = int(outputs[0] == 1)  # An image of one row is cut along its width.
            stage.image_width = 1 if cut else outputs[1]
            stage.halo_bits = max(spans[cut] - window.stride[cut], 0) * bits / a.shape[2 + cut] / gemm.count
        stage.row_bits = bits / max(gemm.count * gemm.m, 1)


def _is_tensor(x: Any) -> bool:
    return isinstance(x, QTensor | np.ndarray)
