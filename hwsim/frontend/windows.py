"""What a language model with a KV cache is called with: windows of tokens, and no padding before them."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hwsim.arith.arrays import as_numbers
from hwsim.errors import DataError, OperandError
from hwsim.frontend.calls import Call

_TAKEN = ("input_ids", "attention_mask", "use_cache")


def windows(calls: Iterable[Call], context: int | None) -> Iterator[Call]:
    """Each row without its padding. One that is longer than the context is cut into pieces."""
    for call in calls:
        named = dict(zip(_TAKEN[:1], call.args, strict=False)) | call.kwargs
        ids, mask = named.get("input_ids"), named.get("attention_mask")
        others = [name for name, value in named.items() if name not in _TAKEN and value is not None]
        if others or len(call.args) > 1:
            what = others[0] if others else "several positional inputs"
            raise DataError(f"a language model with a KV cache takes input_ids and attention_mask, not {what}")
        if not isinstance(ids, Tensor) or ids.is_floating_point() or ids.ndim not in (1, 2):
            raise DataError("a language model takes token ids: integers of shape (samples, tokens)")
        if mask is not None and mask.shape != ids.shape:
            raise DataError(f"attention_mask has shape {tuple(mask.shape)}, and input_ids {tuple(ids.shape)}")
        for number, row in enumerate(torch.atleast_2d(ids.long())):
            tokens = row if mask is None else row[torch.atleast_2d(mask)[number] != 0]
            for piece in tokens.split(context or len(row)) if len(tokens) else ():
                yield Call((piece[None],), {})


def without_padding_mask(kwargs: dict[str, Any]) -> dict[str, Any]:
    """No token attends to what follows it, so padding on the right needs no mask."""
    if (mask := kwargs.get("attention_mask")) is not None:
        is_token = np.atleast_2d(as_numbers(mask, "attention_mask")) != 0
        if is_token.ndim != 2 or (is_token[:, 1:] > is_token[:, :-1]).any():
            raise OperandError("attention_mask may only hide padding on the right; pad there, or run one text a call")
    return {name: value for name, value in kwargs.items() if name not in ("attention_mask", "use_cache")}
