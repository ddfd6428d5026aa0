"""Pruning an ordinary nn.Module, at once or while it trains."""

from collections.abc import Callable, Iterable
from numbers import Integral

import numpy as np
import torch
from torch import nn

from hwsim.arith.arrays import Array
from hwsim.compress.pruning.layers import Prunable, prunables
from hwsim.compress.pruning.selection import GONE, By, Target, chosen_masks, magnitudes
from hwsim.engine.accelerator import Accelerator, accelerator
from hwsim.errors import HwsimError, ModelError, SpecError, suggest
from hwsim.files import StrPath
from hwsim.spec.rules import matching

Patterns = str | Iterable[str]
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
        """The masks are in the model's."""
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
) -> dict[Prunable, Target]:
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
    if sparsity is None:  # A rule can take the pattern from some layers. If none has one, `Target` says so.
        specs = {name: own for name, own in specs.items() if own and own.sparsity.pattern} or specs
    return {found[name]: Target.of(sparsity, by, own) for name, own in specs.items()}


def _choose(targets: dict[Prunable, Target], progress: float, regrowth: bool) -> int:
    """Gives the number of weights that came back. An error leaves all masks as they were."""
    chosen: list[Array] = []
    first = next(iter(targets.values()))
    if first.by is By.GLOBAL:
        # A weight that tied layers share counts once, and gets one mask.
        keys = [(id(layer.parameter), layer.is_transposed) for layer in targets]
        distinct = dict(zip(keys, targets, strict=True))
        masks = chosen_masks([_scores(layer, regrowth) for layer in distinct.values()], first, progress)
        by_key = dict(zip(distinct, masks, strict=True))
        chosen = [by_key[key].copy() for key in keys]
    else:
        for layer, target in targets.items():
            chosen += chosen_masks([_scores(layer, regrowth)], target, progress)
    regrown = 0
    for layer, kept in zip(targets, chosen, strict=True):
        old = layer.masked().mask
        new = layer.turned(torch.from_numpy(kept)).to(old.device)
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
