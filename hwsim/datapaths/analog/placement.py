"""Which macro, row and column holds each weight, and the draws that belong to those places."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.arith.buffers import flat
from hwsim.arith.random import hashed_at, stream_key
from hwsim.arith.self_check import SelfCheck
from hwsim.arith.threads import over_rows
from hwsim.arith.tile import Shape, instruction_sets
from hwsim.datapaths.analog.conversion import normals
from hwsim.spec import Spec

_PIECE = 1 << 14
_CHECK = SelfCheck("normal draws", normals)


class Site(NamedTuple):
    tile: Array
    """A layer's tiles are numbered by group, then across the outputs, and innermost along k."""
    macro: Array
    row: Array
    column: Array


@dataclass(frozen=True)
class Placement:
    """A layer's `slots` rows and `outputs` columns of weights. A weight's slices lie side by side, the lowest first."""

    spec: Spec
    layer: str
    slots: int
    outputs: int

    @cached_property
    def tiles_along_k(self) -> int:
        return max(-(-self.slots // self.spec.array.rows), 1)

    @cached_property
    def tiles_per_group(self) -> int:
        return self.tiles_along_k * -(-self.outputs // self.spec.slicing.outputs_per_macro)

    def site(self, group: Array | int, slot: Array | int, output: Array | int, digit: Array | int) -> Site:
        """The arguments broadcast."""
        spec, slicing = self.spec, self.spec.slicing
        (down, row), (across, place) = np.divmod(slot, spec.array.rows), np.divmod(output, slicing.outputs_per_macro)
        tile = np.asarray(group * self.tiles_per_group + across * self.tiles_along_k + down)
        macro = tile % spec.macro.count if spec.macro.count else tile
        return Site(tile, macro, np.asarray(row), np.asarray(place * len(slicing.weights.digits) + digit))

    def silicon_key(self, effect: str) -> int:
        """Key the draws that are fixed when a chip is made. With `macro.count`, all layers share the same macros."""
        return stream_key(self.spec.seed, "silicon", effect, "" if self.spec.macro.count else self.layer)

    def programming_key(self, effect: str, *more: int | str) -> int:
        """Key the draws that are new each time a tile is written."""
        return stream_key(self.spec.seed, "programming", effect, self.layer, *more)


def normal_at(key: int, positions: Array) -> Array:
    """Draw a float32 normal number for each position, by the same steps as read noise."""
    places = flat(positions)

    def draw(isa: str) -> Array:
        out, line = np.empty(positions.size, np.float32), Shape(isa, 32, 1, 4)

        def fill(first: int, end: int) -> None:
            for at in range(first, end, _PIECE):
                piece = slice(at, min(at + _PIECE, end))
                normals(line, flat(top_bits(key, places[piece])), out[piece])

        over_rows(fill, len(places), 4)
        return out.reshape(positions.shape)

    return _CHECK(instruction_sets()[0], draw)


def top_bits(key: int, positions: Array) -> Array:
    return (hashed_at(key, positions) >> np.uint64(32)).astype(np.uint32).view(np.int32)
