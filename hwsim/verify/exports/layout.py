"""The order in which a workload's numbers lie in a file, and how they fill its words."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.arith.modes import Choice
from hwsim.datapaths.timing import Tiling
from hwsim.errors import OperandError, suggest
from hwsim.formats.packing import BitOrder
from hwsim.verify.vectors.signals import AXES, BY_BLOCK, CONVERSIONS, PACKED, UNIT_TENSORS, Signal
from hwsim.verify.words import MAX_WORD_BITS, ByteOrder, Packing, Word

IMAGE_AXES = {"inputs": "nchw", "weights": "oihw", "padding": "n", "accumulators": "nchw", "outputs": "nchw"}
ROW = "row"
ALL_TENSORS = "*"


class Arrangement(Choice):
    WHOLE = "whole"
    MATRICES = "matrices"
    TILES = "tiles"


class FileType(Choice):
    HEX = "hex"
    BIN = "bin"
    COE = "coe"
    MIF = "mif"
    RAW = "raw"
    NPY = "npy"
    C = "c"


@dataclass(frozen=True)
class Layout:
    """`lanes` and `word_bits` take one number, or one for each tensor by name, with "*" for the rest."""

    arrangement: Arrangement | str = Arrangement.WHOLE
    skew: bool = False
    orders: tuple[str, ...] = ()
    """Each tensor that has the axes of one of these, such as nhwc or nk, lies in that order."""
    file_types: tuple[FileType | str, ...] = (FileType.HEX,)
    word_bits: Mapping[str, int] | int = field(default_factory=dict)
    lanes: Mapping[str, int | str] | int | str = field(default_factory=dict)
    lane_order: BitOrder | str = BitOrder.LSB
    byte_order: ByteOrder | str = ByteOrder.LITTLE
    adc_codes: bool = False
    """Whether a model's analog layers have them too. Patterns always do."""

    def __post_init__(self) -> None:
        settled: dict[str, Any] = {
            "arrangement": Arrangement.parse(self.arrangement),
            "orders": tuple(map(_checked_order, _listed(self.orders))),
            "file_types": tuple(dict.fromkeys(map(FileType.parse, _listed(self.file_types)))),
            "word_bits": _by_tensor(self.word_bits, "--word-bits"),
            "lanes": _by_tensor(self.lanes, "--lanes"),
            "lane_order": BitOrder.parse(self.lane_order),
            "byte_order": ByteOrder.parse(self.byte_order),
        }
        vars(self).update(settled)
        if not self.file_types:
            raise OperandError("an export needs at least one file type")
        if self.skew and self.arrangement is not Arrangement.TILES:
            raise OperandError("--skew needs --layout tiles")
        if self.orders and self.arrangement is Arrangement.TILES:
            raise OperandError("tiles lie in the order in which the array takes them, so --order does not apply")

    def order_of(self, axes: str) -> str:
        wanted = (order if "g" not in axes or "g" in order else "g" + order for order in self.orders)
        return next((order for order in wanted if sorted(order) == sorted(axes)), axes)

    def packing(self, name: str, signal: Signal) -> Packing:
        """Without a count of lanes, a word has as many equal ones as hold the number."""
        word_bits, lanes = (x.get(name, x.get(ALL_TENSORS)) for x in (self.word_bits, self.lanes))  # type: ignore[union-attr]
        bits, lanes = signal.word.bits, signal.stored.shape[-1] if lanes == ROW else lanes
        if word_bits is None:
            word_bits = bits * int(lanes or 1)
        elif lanes is None:
            lanes = next((n for n in range(int(word_bits) // bits, 1, -1) if int(word_bits) % n == 0), 1)
        lane_bits, rest = divmod(int(word_bits), int(lanes or 1))
        if rest or int(word_bits) > MAX_WORD_BITS:
            why = f"cannot have {lanes} equal lanes" if rest else f"is past the limit of {MAX_WORD_BITS:,} bits"
            raise OperandError(f"{name}: a word of {word_bits} bits {why}")
        if lane_bits < bits and not _fits(signal, lane_bits):
            raise OperandError(
                f"{name} is {signal.word}, and does not fit lanes of {lane_bits} bits; give --word-bits {name}=N"
            )
        return Packing(lane_bits, int(lanes or 1), BitOrder(self.lane_order), ByteOrder(self.byte_order))


def _fits(signal: Signal, bits: int) -> bool:
    low, high = Word(bits, signal.word.signed).limits
    return signal.word.format is None and low <= int(signal.stored.min()) and int(signal.stored.max()) <= high


def _listed(given: Any) -> list[str]:
    return [part for one in ([given] if isinstance(given, str) else given) for part in str(one).split(",")]


def _checked_order(order: str) -> str:
    order, known = order.strip().lower(), ("nchw", "oihw", "mk", "kn", "mn")
    if not any(sorted(order) in (sorted(axes), sorted(axes + "g" * (len(axes) == 2))) for axes in known):
        raise OperandError(f"--order takes the letters of {', '.join(known)} in any order, not '{order}'")
    return order


def _by_tensor(given: Any, flag: str) -> dict[str, Any]:
    settings = dict(given) if isinstance(given, Mapping) else {ALL_TENSORS: given}
    for name, value in settings.items():
        if name not in (ALL_TENSORS, *AXES, *IMAGE_AXES, *CONVERSIONS, *PACKED, *UNIT_TENSORS):
            advice = suggest(str(name), dict.fromkeys((*AXES, *UNIT_TENSORS)))
            raise OperandError(f"{flag}: there is no tensor '{name}'; {advice}")
        if (value, flag) != (ROW, "--lanes"):
            if not str(value).isdecimal() or not 1 <= int(str(value)[:9]) <= MAX_WORD_BITS:
                raise OperandError(f"{flag} takes a number from 1 to {MAX_WORD_BITS:,}, not '{value}'")
            settings[name] = int(value)
    return settings


class Tiles(NamedTuple):
    """A padded workload's tensor as the array takes it: tiles, then the stream, then the PEs of one edge or two."""

    tiling: Tiling
    name: str
    skew: bool

    @property
    def _cut(self) -> list[str]:
        """The tensor's axes that lie on the array. Blocks along k have their own length, and stay whole."""
        axes = AXES[self.name].replace("k", "") if self.name in BY_BLOCK else AXES[self.name]
        return [axis for axis in self.tiling.edges if axis in axes]

    @property
    def _split_axes(self) -> list[str]:
        return [part for axis in AXES[self.name] for part in ([f"{axis}_tile", axis] if axis in self._cut else [axis])]

    @property
    def axes(self) -> list[str]:
        whole = [axis for axis in AXES[self.name] if axis not in self._cut]
        return [whole[0], *(f"{axis}_tile" for axis in self._cut[::-1]), *whole[1:], *self._cut]

    @property
    def is_skewed(self) -> bool:
        return self.skew and self.name in ("inputs", "weights") and len(self._cut) == 1

    def arranged(self, x: Array) -> Array:
        """Axes on the array are spelled out, even where the tensor does not vary along them."""
        edges, lengths = self.tiling.edges, dict(zip(AXES[self.name], x.shape, strict=True))
        lengths |= {axis: getattr(self.tiling.padded, axis) for axis in self._cut}
        shape = list(lengths.values())
        for axis in self._cut:
            lengths[f"{axis}_tile"], lengths[axis] = lengths[axis] // edges[axis], edges[axis]
        split = [lengths[axis] for axis in self._split_axes]
        tiles = np.broadcast_to(x, shape).reshape(split).transpose([self._split_axes.index(axis) for axis in self.axes])
        if not self.is_skewed:
            return tiles
        *outer, steps, lanes = tiles.shape
        skewed = np.zeros((*outer, steps + lanes - 1, lanes), x.dtype)
        for lane in range(lanes):
            skewed[..., lane : lane + steps, lane] = tiles[..., lane]
        return skewed

    def restored(self, tiles: Array) -> Array:
        """Undo `arranged`. The result keeps its padding."""
        if self.is_skewed:
            steps = tiles.shape[-2] - tiles.shape[-1] + 1
            tiles = np.stack([tiles[..., lane : lane + steps, lane] for lane in range(tiles.shape[-1])], -1)
        lengths = dict(zip(self.axes, tiles.shape, strict=True))
        shape = [lengths[axis] * lengths.get(f"{axis}_tile", 1) for axis in AXES[self.name]]
        return tiles.transpose([self.axes.index(axis) for axis in self._split_axes]).reshape(shape)


def reordered(x: Array, axes: str, order: str) -> Array:
    return x.transpose([axes.index(axis) for axis in order])
