"""AdaRound (Nagel et al., 2020) and QDrop (Wei et al., 2022): each part of a network learns how to round."""

import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx import Node
from torch.nn import functional

from hwsim.arith.arrays import Array
from hwsim.arith.modes import Rounding
from hwsim.compress.job import Job, Method
from hwsim.compress.quantizer import LearnedStep
from hwsim.compress.reconstruction.blocks import Block, residual_blocks, single_layers, with_all_uses
from hwsim.compress.reconstruction.samples import ActivationCache, BatchPair, Changes, drawer, in_fast_layout
from hwsim.compress.slots import WIDEST_LEARNED, Slot, Slots, WeightSlot
from hwsim.errors import DataError, SpecError, warn
from hwsim.formats import IntegerFormat, QTensor
from hwsim.formats.spans import element_of
from hwsim.frontend.network import Change, Network, run_nodes
from hwsim.frontend.operators import arguments, consumers

_SHRINKS = np.arange(20, 4, -1) / 20
Edge = tuple[Node, Node]
"""A node, and one that it reads."""
# The penalty's pushes add up to at least a third of this, so that even a short run ends with its choices made.
_LEAST_PUSH = 5.0


class SoftRounding:
    """A layer's weights, each a share of the way from the value below it to the value above."""

    def __init__(self, slot: WeightSlot, fit_scales: bool) -> None:
        self.slot, weights = slot, torch.tensor(slot.weights)
        is_fitted = fit_scales and slot.has_free_scale and slot.settings.headroom == 1
        self._scale = _least_error_scale(slot, weights) if is_fitted else slot.start.scale
        low, high, nearest = (
            _rounded(slot, weights, self._scale, mode)
            for mode in (Rounding.FLOOR, Rounding.CEIL, Rounding.NEAREST_EVEN)
        )
        is_fixed = (weights == 0) | (high <= low)  # Pruned, clipped, or a value of the format already.
        self._low = in_fast_layout(nearest.where(is_fixed, low))
        self._gap = in_fast_layout((high - low).masked_fill_(is_fixed, 0))
        self.shares = in_fast_layout(((weights - low) / self._gap).masked_fill_(is_fixed, 0)).requires_grad_()

    def soft(self, float_weights: Tensor) -> Tensor:
        return torch.addcmul(self._low, self._gap, self.shares)

    @torch.no_grad()
    def harden(self, push: float) -> None:
        """A step down AdaRound's penalty 1 − (2·share − 1)². It bypasses Adam, so the loss's size does not matter."""
        self.shares.mul_(1 + 2 * push).sub_(push).clamp_(0, 1)

    def codes(self) -> QTensor:
        return self.slot.nearest((self._low + self._gap * (self.shares > 0.5)).contiguous().numpy(), self._scale)


class ActivationStep(LearnedStep):
    """LSQ, with integers rounded in torch alone for speed."""

    def _takes_part(self) -> bool:
        return self.slot.settings.headroom == 1

    def forward(self, x: Tensor) -> Tensor:
        fmt, scale = self.slot.format, self.scale(x)
        if scale is None or not isinstance(fmt, IntegerFormat) or fmt.has_own_encode:
            return super().forward(x)
        step: float = self.slot.usable(scale.detach().numpy()).item() * fmt.step
        zero = self.slot.start.zero_point.item()
        clipped = x.clamp((fmt.low - zero) * step, (fmt.high - zero) * step)
        quotients = clipped.detach() / step
        rounded = quotients.round()
        if not torch.is_grad_enabled():
            return rounded.mul_(step)
        out: Tensor = clipped + (rounded - quotients).mul_(step)
        if not scale.requires_grad:
            return out
        change = (scale - scale.detach()).reshape(()).float() * fmt.step
        return torch.addcmul(out, change, self.slope(quotients, rounded, clipped == x))


def _rounded(slot: WeightSlot, weights: Tensor, scale: Array, mode: Rounding) -> Tensor:
    fmt, start = element_of(slot.format), slot.start
    scales = torch.tensor(start.spread(scale), dtype=torch.float32)
    quotients = weights / scales.where(scales != 0, 1)
    if not isinstance(fmt, IntegerFormat):
        return torch.tensor(fmt.decode(fmt.encode(quotients.numpy(), mode)), dtype=torch.float32).mul_(scales)
    zeros = torch.tensor(start.spread(start.zero_point), dtype=torch.float32)
    whole = {Rounding.FLOOR: Tensor.floor_, Rounding.CEIL: Tensor.ceil_, Rounding.NEAREST_EVEN: Tensor.round_}[mode]
    return whole(quotients.div_(fmt.step)).clamp_(fmt.low - zeros, fmt.high - zeros).mul_(scales * fmt.step)


def _least_error_scale(slot: WeightSlot, weights: Tensor) -> Array:
    """The spec's scales, each shrunk to its least squared error. Zero points stay as they are."""
    start = slot.start
    places = torch.tensor(start.spread(np.arange(start.scale.size).reshape(start.scale.shape)))
    scales, errors = np.stack([slot.usable(start.scale * shrink) for shrink in _SHRINKS]), []
    for scale in scales:
        squares = _rounded(slot, weights, scale, Rounding.NEAREST_EVEN).sub_(weights).square_()
        by_place = squares.sum_to_size(places.shape).flatten()
        sums = squares.new_zeros(scale.size).index_add_(0, places.flatten(), by_place)
        errors.append(sums.numpy().reshape(scale.shape))
    return np.asarray(np.take_along_axis(scales, np.argmin(errors, axis=0, keepdims=True), 0)[0])


@dataclass
class AdaRound(Method):
    """Each layer, with its activation function, learns which way to round each weight."""

    name = "adaround"
    steps: int = 500
    """The number of learning steps for each layer or block."""
    rate: float = 0.03
    """Adam's learning rate, as a share of the gap between a weight's two neighbours."""
    positions: int = 400
    """Pixels or tokens of the result in one step."""
    fit_scales: bool = True
    """Weight scales first shrink to the least squared error."""
    fit_biases: bool = False
    """Biases then take up the mean error. This changes the float network's too."""
    cache_mb: float = 1024.0
    seed: int = 0

    def __post_init__(self) -> None:
        for option, least in (("steps", 1), ("positions", 1), ("seed", 0)):
            value = getattr(self, option)
            self._require(option, isinstance(value, int) and value >= least, f"a whole number from {least} up")
        self._require("rate", 0 < self.rate <= 1, "above 0 and at most 1")
        self._require("cache_mb", self.cache_mb > 0, "above 0")

    def _require(self, option: str, holds: bool, wanted: str) -> None:
        if not holds:
            raise SpecError(f"{self.name}: {option} must be {wanted}, not {getattr(self, option)}")

    def _blocks(self, network: Network, layers: Collection[Node]) -> list[Block]:
        return single_layers(network, layers)

    def _activation_options(self) -> tuple[float, float]:
        """The share of activations that skip their rounding, and the rate at which their scales learn."""
        return 0.0, 0.0

    def __call__(self, job: Job) -> None:
        batches, slots, random = job.batches(self.name), job.slots_to_round(self.name), np.random.default_rng(self.seed)
        uses = ([use.node for use in slot.uses] for slot in slots.weights.values())
        blocks = with_all_uses(job.network, self._blocks(job.network, slots.by_use), uses)
        activations = _activations(slots)
        cache = ActivationCache(
            job.network, [batches[i] for i in random.permutation(len(batches))], self.cache_mb * 2**20
        )
        changes: dict[Edge, Change] = {edge: partial(_in_turn, own) for edge, own in activations.items()}
        fewest, settled, shifts = len(batches), set[ActivationStep](), dict[Edge, Tensor]()
        with job.progress(type(self).__name__, len(blocks) * self.steps) as advance:
            for block in blocks:
                pairs = cache.before(block.nodes[0], changes)
                if not pairs:
                    name = slots.weights[block.layers[0]].name
                    raise DataError(f"{self.name}: one batch at layer {name} needs more than cache_mb={self.cache_mb}")
                fewest, firsts = min(fewest, len(pairs)), [layer for layer in block.layers if layer in slots.weights]
                weights = [SoftRounding(slots.weights[layer], self.fit_scales) for layer in firsts]
                narrow = {
                    edge: [x for x in own if x.slot.format.bits <= WIDEST_LEARNED]
                    for edge, own in activations.items()
                    if edge[0] in block.nodes
                }
                # A scale that several blocks share is learned by the first.
                met = dict.fromkeys(x for own in narrow.values() for x in own if x not in settled)
                learners = [x for x in met if x.learns and self._activation_options()[1]]
                for _ in self._steps(job.network, block, pairs, weights, narrow, learners, random):
                    advance(1)
                settled.update(met)
                for one in learners:
                    job.take(one.requires_grad_(False))
                for rounding in weights:
                    job.choose(rounding.slot, codes := rounding.codes())
                    changes |= dict.fromkeys(_weight_edges(rounding), partial(_dequantized, codes))
                for layer in block.layers:
                    if self.fit_biases and (bias := arguments(layer)["bias"]) is not None:
                        shifts[layer, bias] = _mean_error(job.network, block, layer, pairs, changes)
                        changes[layer, bias] = shifts[layer, bias].add
        # Not before the end, since the float network gives each block's targets.
        for bias in dict.fromkeys(bias for _, bias in shifts):
            layers = [layer for layer, own in shifts if own is bias]
            moved = job.network.constants[bias] + torch.stack([shifts[layer, bias] for layer in layers]).mean(0)
            job.network.change_constant(layers, layers[0].args.index(bias), moved)
            job.has_corrected_biases = True
        if fewest < len(batches):
            message = f"at some layers only {fewest} of {len(batches)} calibration batches fit cache_mb={self.cache_mb}"
            warn(f"{self.name}: {message}")

    def _steps(
        self,
        network: Network,
        block: Block,
        pairs: list[BatchPair],
        weights: list[SoftRounding],
        activations: dict[Edge, list[ActivationStep]],
        learners: list[ActivationStep],
        random: np.random.Generator,
    ) -> Iterator[None]:
        drop, scale_rate = self._activation_options()
        inputs = [[x for node in block.inputs if isinstance(x := pair.exact[node], Tensor)] for pair in pairs]
        if not (pairs := [pair for pair, own in zip(pairs, inputs, strict=True) if all(x.numel() for x in own)]):
            return  # No token went to this expert, so its weights keep their nearest codes.
        draw, mix = drawer(network, block, pairs, self.positions, random), partial(_mixed, drop, random)
        constants = {x: network.constants[x] for n in block.nodes for x in n.all_input_nodes if x in network.constants}
        constants |= {x: in_fast_layout(constants[x]) for one in weights for _, x in _weight_edges(one)}
        changes: dict[Edge, Change] = {edge: one.soft for one in weights for edge in _weight_edges(one)}
        changes |= {edge: partial(_sometimes, mix, own) for edge, own in activations.items() if own}
        scales = [one.requires_grad_().growth for one in learners]
        groups: list[dict[str, Any]] = [{"params": [one.shares for one in weights]}, {"params": scales}]
        optimizer = torch.optim.Adam(groups, self.rate, betas=(0.9, 0.99), eps=1e-20, fused=True)
        for step in range(self.steps):
            pair, done = draw(), step / self.steps
            exact = constants | pair.exact
            rounded = constants | {x: mix(pair.exact[x], pair.rounded[x]) for x in block.inputs}
            run_nodes(block.nodes, exact, {}, {})
            with torch.enable_grad():
                run_nodes(block.nodes, rounded, changes, {})
                loss = torch.stack([functional.mse_loss(rounded[x], exact[x], reduction="sum") for x in block.outputs])
                if not loss.isfinite().all():
                    raise DataError(f"{self.name}: the error at layer {weights[0].slot.name} is NaN or infinite")
                optimizer.zero_grad()
                loss.sum().backward()
            optimizer.param_groups[1]["lr"] = scale_rate * (1 + math.cos(math.pi * done)) / 2
            optimizer.step()
            for one in weights:
                one.harden(max(self.rate, _LEAST_PUSH / self.steps) * done**2)
            yield


@dataclass
class QDrop(AdaRound):
    """Each residual block learns its rounding and its activations' scales, while some activations stay exact."""

    name = "qdrop"
    steps: int = 300
    rate: float = 0.02
    drop: float = 0.5
    """The chance that a step leaves an activation unrounded."""
    scale_rate: float = 2e-3

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require("drop", 0 <= self.drop < 1, "at least 0 and below 1")
        self._require("scale_rate", 0 <= self.scale_rate <= 0.1, "from 0 to 0.1")

    def _blocks(self, network: Network, layers: Collection[Node]) -> list[Block]:
        return residual_blocks(network, layers)

    def _activation_options(self) -> tuple[float, float]:
        return self.drop, self.scale_rate


def _activations(slots: Slots) -> dict[Edge, list[ActivationStep]]:
    """A tensor that is rounded as it is made counts as rounded by each reader, so that the next block learns it."""
    found: dict[Edge, list[Slot]] = {(user, x): [slot] for x, slot in slots.written.items() for user in consumers(x)}
    for edge, slot in slots.read.items():
        found.setdefault(edge, []).append(slot)
    quantizers = {slot: ActivationStep(slot).requires_grad_(False) for own in found.values() for slot in own}
    return {edge: [quantizers[slot] for slot in own] for edge, own in found.items()}


def _weight_edges(rounding: SoftRounding) -> list[Edge]:
    return [(use.node, use.node.all_input_nodes[1]) for use in rounding.slot.uses]


def _dequantized(codes: QTensor, float_weights: Tensor) -> Tensor:
    return torch.from_numpy(codes.dequantize(np.float32))


def _in_turn(quantizers: list[ActivationStep], x: Tensor) -> Tensor:
    return reduce(lambda value, quantizer: quantizer(value), quantizers, x)


def _sometimes(mix: Callable[[Tensor, Tensor], Tensor], quantizers: list[ActivationStep], x: Tensor) -> Tensor:
    return mix(x, _in_turn(quantizers, x))


def _mixed(drop: float, random: np.random.Generator, exact: Tensor, rounded: Tensor) -> Tensor:
    if not drop or not isinstance(rounded, Tensor) or not rounded.is_floating_point():
        return rounded
    # The draws lie in memory as the tensor does, which keeps the choice fast and the layout as it is.
    draws = torch.from_numpy(random.random(rounded.numel(), np.float32))
    is_dropped = (draws < drop).as_strided(rounded.shape, torch.empty_like(rounded, device="meta").stride())
    return torch.where(is_dropped, exact, rounded)


@torch.no_grad()
def _mean_error(network: Network, block: Block, layer: Node, pairs: list[BatchPair], changes: Changes) -> Tensor:
    """By how much each of the layer's channels falls short of the float network's."""
    nodes, channel_axis = block.nodes[: block.nodes.index(layer) + 1], 1 - network.constants[layer.args[1]].ndim  # type: ignore[index]
    total, count = torch.zeros((), dtype=torch.float64), 0
    for pair in pairs:
        exact, rounded = network.constants | pair.exact, network.constants | pair.rounded
        run_nodes(nodes, exact, {}, {})
        run_nodes(nodes, rounded, changes, {})
        errors = (exact[layer] - rounded[layer]).movedim(channel_axis, 0).unsqueeze(-1).flatten(1)
        total, count = total + errors.sum(1), count + errors.shape[1]
    return (total / count).float()
