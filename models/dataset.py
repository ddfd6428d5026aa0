"""Samples and their targets, read a batch at a time."""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby, islice
from typing import Any, Generic, NamedTuple, Self, TypeVar, overload

import numpy as np
from numpy.typing import NDArray

from hwsim.arith.arrays import as_numbers
from hwsim.errors import DataError, OperandError

T = TypeVar("T")
# A target for each sample, of any shape and type: a class, a number, an array, a text, or a dict of boxes.
Labels = NDArray[Any] | Sequence[Any]
# A batch: one array, or several by the names of a model's arguments.
Inputs = NDArray[Any] | dict[str, NDArray[Any]]
# Takes a number of samples and a batch size, and yields the inputs of that many samples from the first on.
Reader = Callable[[int, int], Iterator[Inputs]]


@dataclass(frozen=True)
class Lazy(Sequence[T]):
    """A sequence whose items are loaded each time that they are used, so that it takes no memory."""

    load: Callable[[int], T]
    numbers: range

    def __len__(self) -> int:
        return len(self.numbers)

    @overload
    def __getitem__(self, index: int) -> T: ...
    @overload
    def __getitem__(self, index: slice) -> "Lazy[T]": ...
    def __getitem__(self, index: int | slice) -> "T | Lazy[T]":
        return Lazy(self.load, self.numbers[index]) if isinstance(index, slice) else self.load(self.numbers[index])

    def __iter__(self) -> Iterator[T]:
        return map(self.load, self.numbers)


class Cursor(Generic[T]):
    """Gets a stream's items by their numbers. It is quick in ascending order, and otherwise starts again."""

    def __init__(self, start: Callable[[], Iterator[T]], name: str) -> None:
        self._start, self._name, self._local = start, name, threading.local()

    def __reduce__(self) -> tuple[Any, ...]:
        return Cursor, (self._start, self._name)

    def __call__(self, number: int) -> T:
        # The place is forgotten until the read has succeeded, since a stream that has raised is spent.
        passed, stream = vars(self._local).pop("place", (0, None))
        if stream is None or number < passed:
            passed, stream = 0, self._start()
        found: list[T] = list(islice(stream, number - passed, number - passed + 1))
        if not found:
            raise DataError(f"{self._name} ends before sample {number}; it must give the same samples on every pass")
        self._local.place = number + 1, stream
        return found[0]


class Group(NamedTuple):
    """A batch, with the place of each of its samples in the data."""

    numbers: Sequence[int]
    inputs: Inputs
    labels: Labels | None


@dataclass(frozen=True, eq=False)
class Dataset:
    """Each pass over `batches` reads the inputs anew, and the labels too if they are lazy."""

    read: Reader = field(repr=False)
    count: int
    sample_shape: tuple[int, ...]
    """The shape of a sample's first input. Where shapes differ, it is the longest text's, or the first sample's."""
    labels: Labels | None = field(default=None, repr=False)
    first: int = field(default=0, kw_only=True)
    """The first sample's number in the data that it was read from."""
    holds_images: bool = field(default=False, kw_only=True)
    """Whether the inputs come from preprocessing."""
    class_folders: int | None = field(default=None, kw_only=True)
    """The number of folders, if the labels are only their places in sorted order."""

    @classmethod
    def from_arrays(cls, inputs: Any, labels: Any = None) -> Self:
        """Samples that are already in memory: an array or a tensor, or several by the names of a model's arguments."""
        arrays = each_input(lambda x: _as_array(x, "inputs"), inputs)
        counts = {name: x.shape[0] if x.ndim else 0 for name, x in named(arrays).items()}
        if len(set(counts.values())) != 1:
            found = ", ".join(f"{name} has {count}" for name, count in counts.items()) or "there are no inputs"
            raise DataError(f"the inputs must have the same number of samples, but {found}")
        labels, count = None if labels is None else _as_labels(labels), max(counts.values())
        if labels is not None and len(labels) != count:
            raise DataError(f"there are {len(labels)} labels for {count} samples")

        def read(count: int, batch_size: int) -> Iterator[Inputs]:
            # Copies, because a model may work in place on its input.
            return (each_input(lambda x, span=span: x[span].copy(), arrays) for span in spans(count, batch_size))

        return cls(read, count, first_input(arrays).shape[1:], labels)

    def __len__(self) -> int:
        return self.count

    @property
    def labelled(self) -> bool:
        return self.labels is not None

    @property
    def span(self) -> dict[str, int]:
        """Which samples of the data these are, for a report."""
        return {"first": self.first, "count": self.count}

    def labels_of(self, numbers: Iterable[int]) -> Labels | None:
        """These samples' targets: an array if they stack, and otherwise a list."""
        if isinstance(self.labels, np.ndarray):
            return self.labels[list(numbers)]
        return None if self.labels is None else gathered([self.labels[number] for number in numbers])

    def check_classes(self, outputs: int) -> None:
        """Sorted order numbers the folders rightly only if each class has one. One logit stands for two classes."""
        if self.class_folders not in (None, max(outputs, 2)):
            raise DataError(
                f"the data has {self.class_folders} folders and the model {outputs} outputs, so sorted order cannot "
                "give the labels; name each folder by its class index, or write a labels.csv"
            )

    def drop(self, skipped: int) -> Self:
        """The data without its first `skipped` samples."""
        if not skipped:
            return self
        labels = None if self.labels is None else self.labels[skipped:]
        read = self._reader_after(skipped)
        return replace(self, read=read, count=self.count - skipped, labels=labels, first=self.first + skipped)

    def _reader_after(self, skipped: int) -> Reader:
        def read(count: int, batch_size: int) -> Iterator[Inputs]:
            singles = islice(self.read(skipped + count, 1), skipped, None)
            return batched((each_input(lambda x: x[0], single) for single in singles), batch_size)

        return read

    def take(self, limit: int | None) -> Self:
        """The first `limit` samples, or all of them if there are fewer or `limit` is None."""
        if limit is None:
            return self
        check_limit(limit)
        labels = None if self.labels is None else self.labels[:limit]
        return replace(self, count=min(limit, self.count), labels=labels)

    def batches(self, batch_size: int) -> Iterator[tuple[Inputs, Labels | None]]:
        """(inputs, labels) in order. A batch ends early at the end, or where the samples' shape changes."""
        _check_batch_size(batch_size)
        return ((group.inputs, group.labels) for group in self._in_order(batch_size))

    def groups(self, batch_size: int, in_order: bool = False) -> Iterator[Group]:
        """Every sample once. Unless `in_order`, a batch may gather samples of one length from anywhere."""
        _check_batch_size(batch_size)
        return self._in_order(batch_size)

    def _in_order(self, batch_size: int) -> Iterator[Group]:
        end = 0
        for inputs in self.read(self.count, batch_size):
            start, end = end, end + len(first_input(inputs))
            yield Group(range(start, end), inputs, self.labels_of(range(start, end)))

    def chosen(self, numbers: Sequence[int]) -> Iterator[tuple[int, Inputs]]:
        """Each of these samples as a batch of one, with its number, in ascending order."""
        wanted, batches = set(numbers), self.take(max(numbers) + 1).batches(1)
        return ((number, inputs) for number, (inputs, _) in enumerate(batches) if number in wanted)


@dataclass(frozen=True, eq=False)
class SampleDataset(Dataset):
    """Samples that can be reached in any order, and may differ in shape. They have no batch axis."""

    samples: Sequence[Inputs] = field(default=(), repr=False)

    @classmethod
    def of(cls, samples: Sequence[Inputs], labels: Labels | None = None, holds_images: bool = False) -> Self:
        shape = first_input(samples[0]).shape
        return cls(_reader_of(samples), len(samples), shape, labels, samples, holds_images=holds_images)

    def drop(self, skipped: int) -> Self:
        return replace(super().drop(skipped), samples=self.samples[skipped:])

    def _reader_after(self, skipped: int) -> Reader:
        return _reader_of(self.samples[skipped:])

    def chosen(self, numbers: Sequence[int]) -> Iterator[tuple[int, Inputs]]:
        return ((number, stacked([self.samples[number]])) for number in sorted(set(numbers)) if number < self.count)


def _reader_of(samples: Sequence[Inputs]) -> Reader:
    return lambda count, batch_size: batched(samples[:count], batch_size)


def named(inputs: Inputs) -> dict[str, NDArray[Any]]:
    return inputs if isinstance(inputs, dict) else {"the input": inputs}


def first_input(inputs: Inputs) -> NDArray[Any]:
    return next(iter(named(inputs).values()))


def each_input(change: Callable[..., NDArray[Any]], inputs: Any) -> Inputs:
    return {name: change(x) for name, x in inputs.items()} if isinstance(inputs, Mapping) else change(inputs)


def stacked(samples: Sequence[Any]) -> Inputs:
    if isinstance(samples[0], dict):
        return {name: np.stack([sample[name] for sample in samples]) for name in samples[0]}
    return np.stack(samples)


def batched(samples: Iterable[Inputs], batch_size: int) -> Iterator[Inputs]:
    """Samples are never padded, so a batch ends where their shape changes."""
    for _, alike in groupby(samples, lambda sample: {name: x.shape for name, x in named(sample).items()}):
        while batch := list(islice(alike, batch_size)):
            yield stacked(batch)


def gathered(targets: list[Any]) -> Labels:
    are_numeric = all(isinstance(target, np.ndarray | np.number | np.bool_ | int | float) for target in targets)
    return np.stack(targets) if are_numeric and len(set(map(np.shape, targets))) == 1 else targets


def _as_labels(given: Any) -> Labels:
    if isinstance(given, Lazy):
        return given
    if isinstance(given, list | tuple):
        return gathered([as_target(target) for target in given])
    if not (labels := _as_array(given, "labels")).ndim:
        raise DataError("the labels are one number, not one for each sample")
    return labels


def as_target(given: Any) -> Any:
    """One sample's target, with arrays in place of tensors and lists of numbers."""
    if isinstance(given, Mapping):
        return {key: as_target(value) for key, value in given.items()}
    try:
        return given if isinstance(given, str) else _as_array(given, "a target")
    except OperandError:  # A user's own metric may take any object.
        return given


def _as_array(given: Any, what: str) -> NDArray[Any]:
    if isinstance(given, np.ndarray | np.generic):
        return np.asarray(given)
    array = as_numbers(given, what)
    return array.astype(bool) if str(getattr(given, "dtype", "")) == "torch.bool" else array


def check_limit(limit: int | None) -> None:
    if limit is not None and limit < 1:
        raise DataError(f"the number of samples must be at least 1, not {limit}")


def _check_batch_size(batch_size: int) -> None:
    if batch_size < 1:
        raise DataError(f"the batch size must be at least 1, not {batch_size}")


def spans(count: int, batch_size: int) -> Iterator[slice]:
    """The samples of each batch."""
    return (slice(start, min(start + batch_size, count)) for start in range(0, count, batch_size))
