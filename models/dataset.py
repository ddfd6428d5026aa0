"""Samples and their labels, read a batch at a time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from hwsim.arith.arrays import as_numbers
from hwsim.errors import DataError

Labels = NDArray[np.int64]
# A batch: one array, or several by the names of a model's arguments.
Inputs = NDArray[Any] | dict[str, NDArray[Any]]
# Takes a number of samples and a batch size, and yields the inputs of that many samples from the first on.
Reader = Callable[[int, int], Iterator[Inputs]]


class Group(NamedTuple):
    """A batch, with the place of each of its samples in the data."""

    numbers: Sequence[int]
    inputs: Inputs
    labels: Labels | None


@dataclass(frozen=True, eq=False)
class Dataset:
    """Holds only the labels: each pass over `batches` reads the inputs anew."""

    read: Reader = field(repr=False)
    count: int
    sample_shape: tuple[int, ...]
    """The shape of a sample, or of the largest where they differ."""
    labels: Labels | None = field(default=None, repr=False)
    first: int = field(default=0, kw_only=True)
    """The first sample's number in the data that it was read from."""
    holds_images: bool = field(default=False, kw_only=True)
    """Whether the inputs come from preprocessing."""
    class_folders: int | None = field(default=None, kw_only=True)
    """The number of folders, if the labels are only their places in sorted order."""

    @classmethod
    def from_arrays(cls, inputs: NDArray[Any], labels: Labels | None = None) -> Self:
        """Samples that are already in memory, in arrays or tensors."""
        inputs, labels = _as_array(inputs, "inputs"), None if labels is None else _as_array(labels, "labels")
        if labels is not None and len(labels) != len(inputs):
            raise DataError(f"there are {len(labels)} labels for {len(inputs)} samples")

        def read(count: int, batch_size: int) -> Iterator[NDArray[Any]]:
            # Copies, because a model may work in place on its input.
            return (inputs[span].copy() for span in spans(count, batch_size))

        return cls(read, len(inputs), inputs.shape[1:], labels)

    def __len__(self) -> int:
        return self.count

    @property
    def labelled(self) -> bool:
        return self.labels is not None

    @property
    def span(self) -> dict[str, int]:
        """Which samples of the data these are, for a report."""
        return {"first": self.first, "count": self.count}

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
        def read(count: int, batch_size: int) -> Iterator[NDArray[Any]]:
            samples: Iterator[Any] = islice(self.read(skipped + count, 1), skipped, None)
            while batch := list(islice(samples, batch_size)):
                yield np.concatenate(batch)

        return read

    def take(self, limit: int | None) -> Self:
        """The first `limit` samples, or all of them if there are fewer or `limit` is None."""
        if limit is None:
            return self
        check_limit(limit)
        labels = None if self.labels is None else self.labels[:limit]
        return replace(self, count=min(limit, self.count), labels=labels)

    def batches(self, batch_size: int) -> Iterator[tuple[Inputs, Labels | None]]:
        """(inputs, labels) in order. A batch ends early at the end, or where the samples' length changes."""
        _check_batch_size(batch_size)
        return ((group.inputs, group.labels) for group in self._in_order(batch_size))

    def groups(self, batch_size: int, in_order: bool = False) -> Iterator[Group]:
        """Every sample once. Unless `in_order`, a batch may gather samples of one length from anywhere."""
        _check_batch_size(batch_size)
        return self._in_order(batch_size)

    def _in_order(self, batch_size: int) -> Iterator[Group]:
        end = 0
        for inputs in self.read(self.count, batch_size):
            start, end = end, end + len(next(iter(inputs.values())) if isinstance(inputs, dict) else inputs)
            yield Group(range(start, end), inputs, None if self.labels is None else self.labels[start:end].copy())

    def chosen(self, numbers: Sequence[int]) -> Iterator[tuple[int, Inputs]]:
        """Each of these samples as a batch of one, with its number, in ascending order."""
        wanted, batches = set(numbers), self.take(max(numbers) + 1).batches(1)
        return ((number, inputs) for number, (inputs, _) in enumerate(batches) if number in wanted)


def _as_array(given: Any, what: str) -> NDArray[Any]:
    return given if isinstance(given, np.ndarray) else as_numbers(given, what)


def check_limit(limit: int | None) -> None:
    if limit is not None and limit < 1:
        raise DataError(f"the number of samples must be at least 1, not {limit}")


def _check_batch_size(batch_size: int) -> None:
    if batch_size < 1:
        raise DataError(f"the batch size must be at least 1, not {batch_size}")


def spans(count: int, batch_size: int) -> Iterator[slice]:
    """The samples of each batch."""
    return (slice(start, min(start + batch_size, count)) for start in range(0, count, batch_size))
