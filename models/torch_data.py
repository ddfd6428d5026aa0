"""A torch Dataset or DataLoader as a data set, which gives the same samples in the same order on every pass."""

import random
from collections.abc import Callable, Iterator, Mapping, Sized
from contextlib import contextmanager
from functools import partial
from itertools import count, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch.utils.data import DataLoader, IterableDataset

from hwsim.errors import DataError
from hwsim.frontend.calls import is_tensor, tensors_in
from hwsim.models.arguments import Arguments, check_unused, roles_of
from hwsim.models.arrays import as_input
from hwsim.models.dataset import Cursor, Dataset, Inputs, Lazy, SampleDataset, as_target, named
from hwsim.models.preprocess import NEEDS_PREPROCESS, Preprocessor
from hwsim.usercode import running

_END = object()


def from_torch(
    source: Any,
    arguments: Arguments,
    preprocess: Preprocessor | None = None,
    limit: int | None = None,
    label: str = "the data",
) -> Dataset:
    """A loader's batch size and workers are not used: its collate function gets one sample at a time, and pads none."""
    with _seeded(0, label):
        total, item_getter = _items(source, limit, label)
    if not total:
        raise DataError(f"{label} has no samples")
    split = partial(_split, arguments=arguments, label=label)
    first_inputs, first_target = split(item_getter()(0), 0)
    # Each has its own place in a stream, since a batch's targets are read after its inputs.
    for_inputs, for_targets = item_getter(), item_getter()

    def inputs(number: int) -> Inputs:
        found, where = split(for_inputs(number), number)[0], f"{label}, sample {number}"
        if named(found).keys() != named(first_inputs).keys():
            raise DataError(f"{where} has {', '.join(named(found))}, but sample 0 has {', '.join(named(first_inputs))}")
        arrays = {name: _input(x, preprocess, label, number) for name, x in named(found).items()}
        return arrays if isinstance(found, dict) else next(iter(arrays.values()))

    def target(number: int) -> Any:
        if (found := split(for_targets(number), number)[1]) is None:
            raise DataError(f"{label}, sample {number} has no target, but sample 0 has")
        return as_target(found)

    holds_images = any(isinstance(x, Image.Image) for x in named(first_inputs).values())
    labels = None if first_target is None else Lazy(target, range(total))
    return SampleDataset.of(Lazy(inputs, range(total)), labels, holds_images)


@contextmanager
def _seeded(number: int, label: str) -> Iterator[None]:
    """Run the user's code. Random crops and made-up samples must not change between float's pass and the chip's."""
    with running(Path(label), DataError, label):
        states = random.getstate(), np.random.get_state(), torch.get_rng_state()
        for seed in (random.seed, np.random.seed, torch.default_generator.manual_seed):
            seed(number)
        try:
            yield
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])
            torch.set_rng_state(states[2])


def _items(source: Any, limit: int | None, label: str) -> tuple[int, Callable[[], Callable[[int], Any]]]:
    """The number of samples, and a maker of functions that get a sample by its number."""
    loader = source if isinstance(source, DataLoader) else None
    dataset: Any = source if loader is None else loader.dataset

    def samples_in(item: Any) -> list[Any]:
        if loader is None:
            return [item]
        if loader.batch_sampler is None:
            batch = loader.collate_fn(item)
            count = len(tensors_in(batch)[0])
            return [_row(batch, row, count) for row in range(count)]
        batch = loader.collate_fn([item])
        is_uncollated = isinstance(batch, list) and len(batch) == 1 and batch[0] is item
        return [item if is_uncollated else _row(batch, 0, 1)]

    # Without a batch sampler, the data set's items are whole batches.
    if isinstance(dataset, IterableDataset) or (loader is not None and loader.batch_sampler is None):

        def stream() -> Iterator[Any]:
            with _seeded(0, label):
                items = (
                    iter(dataset) if isinstance(dataset, IterableDataset) else (dataset[i] for i in range(len(dataset)))
                )
            for number in count():
                with _seeded(number, label):
                    samples = None if (item := next(items, _END)) is _END else samples_in(item)
                if samples is None:
                    return
                yield from samples

        return sum(1 for _ in islice(stream(), limit)), lambda: Cursor(stream, label)
    if not isinstance(dataset, Sized):
        raise DataError(f"{type(dataset).__name__} needs a __len__, or must be an IterableDataset")
    order: Any = range(len(dataset))
    if loader is not None and loader.batch_sampler is not None:
        order = list(islice((index for batch in loader.batch_sampler for index in batch), limit))

    def get(number: int) -> Any:
        with _seeded(number, label):
            return samples_in(dataset[order[number]])[0]  # type: ignore[index]

    return len(order[:limit]), lambda: get


def _row(batch: Any, row: int, count: int) -> Any:
    """One of a collated batch's `count` samples. Texts, and a detector's targets, are collated as a plain list."""
    if isinstance(batch, Mapping):
        return {key: _part(value, row, count) for key, value in batch.items()}
    if isinstance(batch, tuple | list):
        return tuple(_part(part, row, count) for part in batch)
    return _part(batch, row, count)


def _part(part: Any, row: int, count: int) -> Any:
    if isinstance(part, Mapping):
        return _row(part, row, count)
    if isinstance(part, tuple | list) and len(part) > 1 and all(map(is_tensor, part)):
        return _row(part, row, count)
    if is_tensor(part) and tuple(part.shape[:1]) != (count,):
        raise DataError(
            f"a batch of {count} has a tensor of shape {tuple(part.shape)}; put the samples along the first axis"
        )
    return part[row]


def _split(item: Any, number: int, arguments: Arguments, label: str) -> tuple[Any, Any]:
    """A sample's inputs, and its target or None."""
    where, wanted = f"{label}, sample {number}", max(len(arguments.required), 1)
    if isinstance(item, Mapping):
        return _split_by_name(item, arguments, where, is_whole=True)
    if not isinstance(item, tuple | list) or not item or all(isinstance(x, int | float) for x in item):
        item = (item,)
    if isinstance(item[0], Mapping) and len(item) <= 2:
        inputs, target = _split_by_name(item[0], arguments, where, is_whole=len(item) == 1)
        return inputs, item[1] if len(item) == 2 else target
    if wanted > 1 and isinstance(item[0], tuple | list) and len(item[0]) == wanted:
        item = (*item[0], *item[1:])
    if len(item) < wanted:
        raise DataError(f"{where} lacks the model's input {arguments.required[len(item)]!r}")
    if len(item) > wanted + 1:
        raise DataError(
            f"{where} has {len(item)} parts, more than the model's inputs and a target; "
            "return a dict with the names of the model's arguments, and 'labels'"
        )
    inputs = item[0] if wanted == 1 else dict(zip(arguments.required, item, strict=False))
    return inputs, item[wanted] if len(item) > wanted else None


def _split_by_name(item: Mapping[Any, Any], arguments: Arguments, where: str, is_whole: bool) -> tuple[Any, Any]:
    values = {str(key): value for key, value in item.items()}
    if not arguments.names:  # The model is not known, so every array is taken for one of its inputs.
        names = tuple(key for key, value in values.items() if is_tensor(value) and key not in ("label", "labels"))
        arguments = Arguments(names) if len(names) > 1 else arguments
    roles = roles_of(list(values), arguments, where)
    for key in values.keys() - {*roles.keys, roles.labels}:
        if is_tensor(values[key]):
            check_unused(f"{where}: {key!r}", int(np.prod(values[key].shape)), arguments, is_whole and not roles.labels)
    target = None if roles.labels is None else values[roles.labels]
    if isinstance(roles.inputs, str):
        return values[roles.inputs], target
    return {name: values[key] for name, key in roles.inputs.items()}, target


def _input(given: Any, preprocess: Preprocessor | None, label: str, number: int) -> NDArray[Any]:
    if isinstance(given, Image.Image):
        if preprocess is None:
            raise DataError(f"{label}: {NEEDS_PREPROCESS}")
        return preprocess(given)
    if not isinstance(array := as_target(given), np.ndarray) or array.dtype.kind not in "biuf":
        raise DataError(f"{label}, sample {number}: an input is a {type(given).__name__}, and no array of numbers")
    return as_input(array[None], label, number)[0, ...]
