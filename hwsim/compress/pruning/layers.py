"""A model's weights that can be pruned, and the masks that sit on them."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize

from hwsim.errors import ModelError

_ATTENTION_WEIGHTS = ("in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight")
_MASK_KEY = re.compile(r"(?:(.*)\.)?parametrizations\.(\w+)\.\d+\.mask")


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
    def _chain(self) -> Any:
        is_parametrized = parametrize.is_parametrized(self.module, self.attribute)
        return self.module.get_submodule(f"parametrizations.{self.attribute}") if is_parametrized else ()

    @property
    def parameter(self) -> object:
        """What the weight is made from. Tied layers have the same."""
        return getattr(self._chain, "original", self._chain) if self._chain else getattr(self.module, self.attribute)

    @property
    def mask(self) -> Mask | None:
        return next((step for step in self._chain if isinstance(step, Mask)), None)

    def masked(self) -> Mask:
        """Its mask; a new one keeps everything."""
        mask = self.mask
        if mask is None:
            mask = Mask(getattr(self.module, self.attribute))
            _own_class(self.module)
            parametrize.register_parametrization(self.module, self.attribute, mask)
        return mask

    def turned(self, x: torch.Tensor) -> torch.Tensor:
        """From the module's layout to torch's, or back."""
        return x.T if self.is_transposed else x

    @torch.no_grad()
    def unmasked(self) -> torch.Tensor:
        """What reaches the mask, in torch's layout."""
        if self.mask is None:
            return self.turned(getattr(self.module, self.attribute))
        seen: list[torch.Tensor] = []
        with self.mask.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
            self._chain()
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
    """Of each pruned layer, in its weight's shape: True where a weight is kept."""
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
        chain: Any = layer.module.get_submodule(f"parametrizations.{layer.attribute}")
        if chain.is_tensor and uses[id(chain.original)] > 1:  # A tied embedding is not pruned with its head.
            chain.original = nn.Parameter(chain.original.detach().clone(), chain.original.requires_grad)
        _own_class(layer.module)
        parametrize.remove_parametrizations(layer.module, layer.attribute)
