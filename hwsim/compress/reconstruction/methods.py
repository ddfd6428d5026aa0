"""AdaRound (Nagel et al., 2020) and QDrop (Wei et al., 2022)."""

import math
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx import Node
from torch.nn import functional

from hwsim.compress.differentiable import Change, run_nodes
from hwsim.compress.job import Job, Method
from hwsim.compress.reconstruction.biases import mean_error
from hwsim.compress.reconstruction.blocks import Block, residual_blocks, single_layers, with_all_uses
from hwsim.compress.reconstruction.cache import Cache, Pair
from hwsim.compress.reconstruction.draws import drawer, in_fast_layout
from hwsim.compress.reconstruction.rounding import ActivationStep, SoftRounding
from hwsim.compress.slots import WIDEST_LEARNED, Slot, Slots
from hwsim.errors import DataError, SpecError, warn
from hwsim.formats import QTensor
from hwsim.frontend.network import Network
from hwsim.frontend.operators import arguments, consumers
from hwsim.frontend.sharing import change_shared_constant

Edge = tuple[Node, Node]
"""A node, and one that it reads."""

# The penalty's pushes add up to at least a third of this, so that even a short run ends with its choices made.
_LEAST_PUSH = 5.0


@dataclass
class _Reconstruction(Method):
    steps: int = 500
    """For each layer or block."""
    rate: float = 0.03
    """Adam's, as a share of the gap between a weight's two neighbours."""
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

    @abstractmethod
    def _blocks(self, network: Network, layers: Collection[Node]) -> list[Block]: ...

    def _activation_options(self) -> tuple[float, float]:
        """The share of activations that skip their rounding, and the rate at which their scales learn."""
        return 0.0, 0.0

    def __call__(self, job: Job) -> None:
        job.refuse_if_corrected(self.name)
        batches, slots, random = job.batches(self.name), job.slots(), np.random.default_rng(self.seed)
        uses = ([use.node for use in slot.uses] for slot in slots.weights.values())
        blocks = with_all_uses(job.network, self._blocks(job.network, slots.by_use), uses)
        activations = _activations(slots)
        cache = Cache(job.network, [batches[i] for i in random.permutation(len(batches))], self.cache_mb * 2**20)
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
                        shifts[layer, bias] = mean_error(job.network, block, layer, pairs, changes)
                        changes[layer, bias] = shifts[layer, bias].add
        # Not before the end, since the float network gives each block's targets.
        for bias in dict.fromkeys(bias for _, bias in shifts):
            layers = [layer for layer, own in shifts if own is bias]
            moved = job.network.constants[bias] + torch.stack([shifts[layer, bias] for layer in layers]).mean(0)
            change_shared_constant(job.network, layers, layers[0].args.index(bias), moved)
            job.has_corrected_biases = True
        if fewest < len(batches):
            message = f"at some layers only {fewest} of {len(batches)} calibration batches fit cache_mb={self.cache_mb}"
            warn(f"{self.name}: {message}")

    def _steps(
        self,
        network: Network,
        block: Block,
        pairs: list[Pair],
        weights: list[SoftRounding],
        activations: dict[Edge, list[ActivationStep]],
        learners: list[ActivationStep],
        random: np.random.Generator,
    ) -> Iterator[None]:
        drop, scale_rate = self._activation_options()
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
class AdaRound(_Reconstruction):
    """Each layer, with its activation function, learns which way to round each weight."""

    name = "adaround"

    def _blocks(self, network: Network, layers: Collection[Node]) -> list[Block]:
        return single_layers(network, layers)


@dataclass
class QDrop(_Reconstruction):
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
