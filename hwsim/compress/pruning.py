"""Pruning: masks on an ordinary nn.Module, set at once or during training, and a method that prunes on compiling."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.utils import parametrize

from hwsim.arith.arrays import Array
from hwsim.compress.job import Job, Method
from hwsim.compress.mask_selection import GONE, By, SparsityTarget, chosen_masks, magnitudes
from hwsim.compress.mask_selection import weight_mask as weight_mask
from hwsim.engine.accelerator import Accelerator, accelerator
from hwsim.errors import HwsimError, ModelError, SpecError, suggest
from hwsim.io import StrPath
from hwsim.spec.rules import matching

_ATTENTION_WEIGHTS = ("in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight")
_MASK_KEY = re.compile(r"(?:(.*)\.)?parametrizations\.(\w+)\.\d+\.mask")
Patterns = str | Iterable[str]


class Mask(nn.Module):
    """A parametrization, so that no optimizer can move a pruned weight from zero."""

    mask: torch.Tensor

    def __init__(self, weight: torch.Tensor) -> None:
        super().__init__()
        self.register_buffer("mask", torch.ones_like(weight, dtype=torch.bool))
        self.trains_pruned = False

    def forward(self, weight: torch.Tensor) -> torch.Tensor:
        # A product with the mask would leave −0, which has a code of its own in float formats.
        masked = torch.where(self.mask, weight, 0)
        return masked.detach() + (weight - weight.detach()) if self.trains_pruned else masked


@dataclass(frozen=True)
class Prunable:
    """One weight tensor, under the name of its layer."""

    name: str
    module: nn.Module
    attribute: str
    is_transposed: bool = False

    @property
    def kind(self) -> str:
        return "conv" if getattr(self.module, self.attribute).ndim > 2 else "linear"

    @property
    def chain(self) -> Any:
        """The weight's parametrizations, if it has any."""
        is_parametrized = parametrize.is_parametrized(self.module, self.attribute)
        return self.module.get_submodule(f"parametrizations.{self.attribute}") if is_parametrized else ()

    @property
    def parameter(self) -> object:
        """The parameter that the weight is made from. Tied layers have the same one."""
        return getattr(self.chain, "original", self.chain) if self.chain else getattr(self.module, self.attribute)

    @property
    def mask(self) -> Mask | None:
        return next((step for step in self.chain if isinstance(step, Mask)), None)

    def masked(self) -> Mask:
        """The layer's mask. If it has none, it gets one that keeps every weight."""
        mask = self.mask
        if mask is None:
            mask = Mask(getattr(self.module, self.attribute))
            _own_class(self.module)
            parametrize.register_parametrization(self.module, self.attribute, mask)
        return mask

    def turned(self, x: torch.Tensor) -> torch.Tensor:
        """Transpose x from the module's layout to torch's, or back."""
        return x.T if self.is_transposed else x

    @torch.no_grad()
    def unmasked(self) -> torch.Tensor:
        """The weight before its mask, in torch's layout."""
        if self.mask is None:
            return self.turned(getattr(self.module, self.attribute))
        seen: list[torch.Tensor] = []
        with self.mask.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
            self.chain()
        return self.turned(seen[0])


def _own_class(module: nn.Module) -> None:
    """torch keeps parametrizations in a class, which deep copies share. A change must not reach those."""
    if parametrize.is_parametrized(module):
        shared = type(module)
        module.__class__ = type(shared.__name__, shared.__bases__, dict(vars(shared)))


def prunables(model: nn.Module) -> Iterator[Prunable]:
    if not isinstance(model, nn.Module):
        raise ModelError(f"pruning takes a torch.nn.Module, not a {type(model).__name__}")
    root = model.get_submodule("layers") if getattr(model, "holds_array_layers", False) else model
    for path, module in root.named_modules():
        if isinstance(module, nn.MultiheadAttention):
            for name in (name for name in _ATTENTION_WEIGHTS if getattr(module, name) is not None):
                yield Prunable(f"{path}.{name.removesuffix('_weight')}".lstrip("."), module, name)
        elif isinstance(module, nn.Linear | nn.Conv1d | nn.Conv2d) or getattr(module, "is_array_layer", False):
            if isinstance(weight := getattr(module, "weight", None), torch.Tensor):
                yield Prunable(path or ("conv" if weight.ndim > 2 else "linear"), module, "weight")
        elif hasattr(module, "nf") and any(cls.__name__ == "Conv1D" for cls in type(module).__mro__):
            # Hugging Face's, known by name so that transformers need not be installed.
            yield Prunable(path or "linear", module, "weight", is_transposed=True)


def masks(model: nn.Module) -> dict[str, torch.Tensor]:
    """Each pruned layer's mask, in its weight's shape: True where a weight is kept."""
    return {layer.name: layer.mask.mask for layer in prunables(model) if layer.mask is not None}


def load_pruned(model: nn.Module, state: Mapping[str, torch.Tensor]) -> None:
    """`load_state_dict` for a model that does not have the state's masks yet."""
    pruned = {(found[1] or "", found[2]) for key in state if (found := _MASK_KEY.fullmatch(key))}
    layers = list(prunables(model))
    paths = {module: path for path, module in model.named_modules()}
    for layer in layers:
        if (paths[layer.module], layer.attribute) in pruned:
            layer.masked()
    try:
        model.load_state_dict(state)
    except RuntimeError as error:
        reason = str(error).splitlines()[-1].strip()[:200]
        raise ModelError(f"the state does not fit the model: {reason}") from error


def remove_masks(model: nn.Module) -> None:
    """Leave ordinary parameters with zeros in them, which further training would fill again."""
    layers = [layer for layer in prunables(model) if layer.mask is not None]
    uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    for layer in layers:
        chain = layer.chain
        if chain.is_tensor and uses[id(chain.original)] > 1:  # A tied embedding is not pruned with its head.
            chain.original = nn.Parameter(chain.original.detach().clone(), chain.original.requires_grad)
        _own_class(layer.module)
        parametrize.remove_parametrizations(layer.module, layer.attribute)


def masked_modules(model: Any) -> set[str]:
    """The modules that our pruning, or torch's, has given a mask."""
    buffers = model.named_buffers() if isinstance(model, torch.nn.Module) else ()
    masks = (name.replace("parametrizations.", "") for name, _ in buffers if name.endswith("mask"))
    paths = {name.rpartition("weight")[0].rstrip("._") for name in masks if "weight" in name}
    return paths | {"linear", "conv"} if "" in paths else paths


SCHEDULES: dict[str, Callable[[float], float]] = {"cubic": lambda t: 1 - (1 - t) ** 3, "linear": lambda t: t}


def prune(
    model: nn.Module,
    sparsity: float | str | None = None,
    by: str = "magnitude",
    *,
    layers: Patterns | None = None,
    exclude: Patterns = (),
    chip: Accelerator | StrPath | None = None,
) -> dict[str, float]:
    """Mask weights in place, and give each pruned layer's share of masked ones. Those masked before stay so.

    `sparsity` is a share, or a pattern such as "2:4"; without it, each layer takes its pattern from `chip`, which also
    gives the order along k. `by` is `magnitude` (in each layer), `global` or `channel`.
    """
    targets = _targets(model, sparsity, by, layers, exclude, chip)
    _choose(targets, 1.0, regrowth=False)
    return _shares(targets)


class GradualPruner:
    """Call `step()` after each step of the optimizer. The other arguments are `prune`'s.

    Masks are chosen anew `every` so many steps after `start`, and are final after `steps` more. With `regrowth`,
    masked weights go on taking gradients until then, and come back if they outgrow others.
    """

    def __init__(
        self,
        model: nn.Module,
        sparsity: float | str | None = None,
        by: str = "magnitude",
        *,
        steps: int,
        start: int = 0,
        every: int = 1,
        schedule: str | Callable[[float], float] = "cubic",
        regrowth: bool = True,
        layers: Patterns | None = None,
        exclude: Patterns = (),
        chip: Accelerator | StrPath | None = None,
    ) -> None:
        for name, value, least in (("steps", steps, 1), ("start", start, 0), ("every", every, 1)):
            if not isinstance(value, Integral) or value < least:
                raise SpecError(f"{name} must be a whole number of at least {least}, not {value!r}")
        if not callable(schedule) and schedule not in SCHEDULES:
            raise SpecError(f"there is no schedule '{schedule}'; {suggest(str(schedule), SCHEDULES)}")
        self.steps, self.start, self.every, self.regrowth = steps, start, every, regrowth
        self.steps_taken = self.regrown = 0
        self._schedule = schedule if callable(schedule) else SCHEDULES[schedule]
        self._targets = _targets(model, sparsity, by, layers, exclude, chip)
        self._train_pruned_weights()

    @property
    def is_done(self) -> bool:
        return self.steps_taken >= self.start + self.steps

    @property
    def sparsity(self) -> dict[str, float]:
        """Each layer's share of masked weights, as it is now."""
        return _shares(self._targets)

    def step(self) -> None:
        elapsed = self.steps_taken + 1 - self.start
        if elapsed == self.steps or (0 < elapsed < self.steps and elapsed % self.every == 0):
            progress = 1.0 if elapsed == self.steps else self._schedule(elapsed / self.steps)
            if not 0 <= progress <= 1:
                raise SpecError(f"a schedule gives a share from 0 to 1 of the final sparsity, not {progress}")
            self.regrown += _choose(self._targets, progress, self.regrowth)
        self.steps_taken += 1
        self._train_pruned_weights()

    def state_dict(self) -> dict[str, int]:
        """The pruner's counters. The masks are in the model's state dict."""
        return {"steps_taken": self.steps_taken, "regrown": self.regrown}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.steps_taken, self.regrown = state["steps_taken"], state["regrown"]
        self._train_pruned_weights()

    def _train_pruned_weights(self) -> None:
        for layer in self._targets:
            layer.masked().trains_pruned = self.regrowth and not self.is_done


def _targets(
    model: nn.Module,
    sparsity: float | str | None,
    by: str,
    layers: Patterns | None,
    exclude: Patterns,
    chip: Accelerator | StrPath | None,
) -> dict[Prunable, SparsityTarget]:
    found = {layer.name: layer for layer in prunables(model)}
    if not found:
        raise ModelError("this model has no linear layer, convolution or attention projection to prune")
    kinds = {name: layer.kind for name, layer in found.items()}
    wanted, unwanted = (matching([x] if isinstance(x, str) else x, kinds) for x in (layers, exclude))
    names = [name for name in wanted if name not in unwanted]
    if not names:
        raise ModelError("layers and exclude leave no layer to prune")
    spec = None if chip is None else accelerator(chip).spec
    specs = {name: spec and spec.for_layer(name, kinds[name]) for name in names}
    if sparsity is None:  # A rule can take the pattern from some layers. If none has one, `SparsityTarget` says so.
        specs = {name: own for name, own in specs.items() if own and own.sparsity.pattern} or specs
    return {found[name]: SparsityTarget.of(sparsity, by, own) for name, own in specs.items()}


def _choose(targets: dict[Prunable, SparsityTarget], progress: float, regrowth: bool) -> int:
    """Set new masks, and return the number of weights that came back. An error leaves all masks as they were."""
    # In global pruning, a weight that tied layers share counts once, and gets one mask.
    keys = {x: (id(x.parameter), x.is_transposed) if own.by is By.GLOBAL else x for x, own in targets.items()}
    distinct = {key: layer for layer, key in keys.items()}
    scores = [_scores(layer, regrowth) for layer in distinct.values()]
    chosen = dict(zip(distinct, chosen_masks(scores, [targets[x] for x in distinct.values()], progress), strict=True))
    regrown = 0
    for layer, key in keys.items():
        old = layer.masked().mask
        new = layer.turned(torch.from_numpy(chosen[key].copy())).to(old.device)
        new = new if regrowth else new & old
        regrown += int((new & ~old).sum())
        # A new tensor, since a graph that has yet to run backward may hold the old one.
        layer.masked().mask = new.contiguous()
    return regrown


def _scores(layer: Prunable, regrowth: bool) -> Array:
    try:
        scores = magnitudes(layer.unmasked())
    except HwsimError as error:
        raise ModelError(f"layer {layer.name}: {error}") from error
    if regrowth or layer.mask is None:
        return scores
    return np.where(layer.turned(layer.mask.mask).cpu().numpy(), scores, GONE)


def _shares(layers: Iterable[Prunable]) -> dict[str, float]:
    return {layer.name: int((~layer.masked().mask).sum()) / layer.masked().mask.numel() for layer in layers}


@dataclass
class Prune(Method):
    name = "prune"
    sparsity: str = ""
    """A share or an N:M pattern. Without one, each layer that has a `sparsity.pattern` takes that."""
    by: str = "magnitude"

    def __post_init__(self) -> None:
        SparsityTarget.of(self.sparsity or "2:4", self.by, None)

    def __call__(self, job: Job) -> None:
        job.refuse_if_rounded(self.name)
        slots = list(job.slots().weights.values())
        slots = [slot for slot in slots if self.sparsity or slot.spec.sparsity.pattern] or slots
        targets = [SparsityTarget.of(self.sparsity or None, self.by, slot.spec) for slot in slots]
        scores = [magnitudes(torch.from_numpy(slot.weights)) for slot in slots]
        for slot, mask in zip(slots, chosen_masks(scores, targets), strict=True):
            layers = [use.node for use in slot.uses]
            job.network.change_constant(layers, 1, torch.from_numpy(slot.weights * mask))
        job.pruned |= {use.name for slot in slots for use in slot.uses}
        job.capture.forget_ranges()
