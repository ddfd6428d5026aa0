"""The tensors in a file, or a model's weights, one at a time."""

import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from hwsim.arith.arrays import Array, as_numbers, locate
from hwsim.errors import DataError, first_line
from hwsim.io.arrays import StoredArray, archive_keys

_ARRAY_FILES = (".npy", ".npz")


def holds_weights(source: str) -> bool:
    return Path(source).suffix.lower() not in _ARRAY_FILES


def read_tensors(source: str) -> Iterator[Array]:
    """Every array of a .npy or .npz file. Of a model or a .safetensors file, each weight as (outputs, k)."""
    count = 0
    for name, tensor in _weights(source) if holds_weights(source) else _arrays(Path(source).expanduser()):
        x = as_numbers(tensor, name)
        if (bad := ~np.isfinite(x)).any():
            raise DataError(f"{locate(bad, x, name)}, so no scale can be chosen")
        count += 1
        yield x
    if not count:
        raise DataError(
            f"{source} holds no {'float weights of two or more axes' if holds_weights(source) else 'arrays'}"
        )


def _arrays(path: Path) -> Iterator[tuple[str, Array]]:
    for key in archive_keys(path) if path.suffix.lower() == ".npz" else [None]:
        stored = StoredArray(path, key)
        if stored.shape and stored.size:  # Not a step count or a scale beside the tensors.
            yield stored.name, stored.whole()


def _weights(source: str) -> Iterator[tuple[str, object]]:
    from safetensors import SafetensorError, safe_open

    from hwsim.models.sources import load_model

    if not source.lower().endswith(".safetensors"):
        for path, module in load_model(source).module.named_modules():
            for name, weight in module.named_parameters(path, recurse=False):
                # A leading axis of 1 marks a class token or a table of positions, which no product takes.
                if (
                    weight.ndim > 1
                    and weight.numel()
                    and weight.is_floating_point()
                    and (weight.ndim != 3 or len(weight) > 1)
                ):
                    yield name, weight.T if type(module).__name__ == "Conv1D" else weight.flatten(1)
        return
    try:
        with safe_open(os.path.expanduser(source), "pt") as file:
            for name in file.offset_keys():
                weight = file.get_tensor(name)
                if weight.ndim > 1 and weight.numel() and weight.is_floating_point():
                    yield name, weight.flatten(1)
    except (OSError, SafetensorError) as error:
        raise DataError(f"cannot read {source}: {first_line(error)}") from error
