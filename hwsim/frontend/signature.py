"""Finding a model's arguments in an example, and in batches of calibration data."""

import inspect
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from hwsim.arith.arrays import as_numbers
from hwsim.errors import DataError
from hwsim.frontend.calls import ModelCall, is_tensor, to_torch
from hwsim.frontend.encoder_decoder import has_encoder
from hwsim.graph.cache import DECODER_IDS
from hwsim.graph.program import map_leaves

_LABEL_KEYS = ("label", "labels")


def _prepared(leaf: Any) -> Any:
    if not is_tensor(leaf):
        return leaf
    tensor = to_torch(as_numbers(leaf, "the input"))
    return tensor.bool() if leaf.dtype in (torch.bool, np.bool_) else tensor


class Signature:
    """The named parameters of a model's `forward`."""

    def __init__(self, model: torch.nn.Module) -> None:
        found = inspect.signature(model.forward).parameters.values()
        self.parameters = {p.name: p for p in found if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
        self.required = [name for name, p in self.parameters.items() if p.default is p.empty]
        self.has_encoder = has_encoder(model)

    def is_default(self, name: str, value: Any) -> bool:
        default = self.parameters[name].default if name in self.parameters else None
        return type(default) is type(value) and bool(default == value)

    def positional_names(self, count: int) -> tuple[str, ...]:
        """The names of the positional parameters, made up where there are fewer than `count`."""
        names = [name for name, p in self.parameters.items() if p.kind is not p.KEYWORD_ONLY]
        return (*names, *(f"input_{i}" for i in range(len(names), count)))

    def example_call(self, example: Any) -> ModelCall:
        """The call for an example: a tensor, a tuple of positional inputs or a dict of keyword inputs."""
        if isinstance(example, Mapping):
            # An encoder-decoder's labels are what its decoder reads.
            kept = [*self.required, *["labels"] * (self.has_encoder and example.get(DECODER_IDS) is None)]
            call = ModelCall((), {k: v for k, v in example.items() if k not in _LABEL_KEYS or k in kept})
        else:
            call = ModelCall(tuple(example) if isinstance(example, tuple | list) else (example,), {})
        if not any(map(is_tensor, pytree.tree_leaves(call))):
            raise DataError(
                f"a batch is a tensor, a dict of keyword inputs or an (input, label) pair, not {type(example).__name__}"
            )
        return ModelCall(*map_leaves(_prepared, tuple(call)))

    def calibration_calls(self, batches: Any) -> Iterator[ModelCall]:
        """As `example_call`, but a tuple ends in labels after the inputs that the model needs. One batch will do."""
        if is_tensor(batches) or isinstance(batches, Mapping):
            batches = [batches]
        if isinstance(batches, str) or not (isinstance(batches, Iterable) or hasattr(batches, "__getitem__")):
            raise DataError(f"calibration is an iterable of batches, not {type(batches).__name__}")
        for batch in batches:
            if isinstance(batch, tuple | list) and batch:
                batch = batch[: max(len(self.required), 1)] if is_tensor(batch[0]) else batch[0]
            call = self.example_call(batch)
            if next(filter(is_tensor, pytree.tree_leaves(call))).numel():
                yield call
