"""How weights are programmed into an analog array, one cell at a time. Conductances are float32 numbers, in µS."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from hwsim.reference.analog import digits_of, hash32, normal
from hwsim.reference.rounding import round_to_float32
from hwsim.spec import Spec
from hwsim.spec.arrays import array_of

DeviceEffect = Callable[[str, Sequence[float], Callable[[str], float]], float]
"""It takes the name of a `Device` method, that method's conductances and its normal draws, and gives what it adds."""


class CellSite(NamedTuple):
    tile: int
    macro: int
    row: int
    bit_line: int


def _f32(x: float) -> float:
    """Round the float64 result of one step. float64 has enough bits for the second rounding to change nothing."""
    return float(round_to_float32(x))


@dataclass(frozen=True)
class CellProgrammer:
    """It programs one layer. `stream_key` turns the name of a random stream into its key."""

    spec: Spec
    layer: str
    device: DeviceEffect
    stream_key: Callable[..., int]

    def program(
        self, weights: Mapping[int, Sequence[int]], group: int
    ) -> tuple[dict[tuple[int, int, int], int], list[float]]:
        """Return each fixed-point digit by (slice, slot, output), and each tile's drift compensation.

        `weights` has a row of outputs for each slot of k that is used. Earlier groups fill the earlier tiles.
        """
        spec, slicing = self.spec, self.spec.slicing
        slices, lines = len(slicing.weights.digits), slicing.cells_per_column
        tiles_along_k = max(weights) // spec.array.rows + 1
        tiles = tiles_along_k * math.ceil(len(weights[max(weights)]) / slicing.outputs_per_macro)
        held, first_sizes, sizes = {}, Counter[int](), Counter[int]()
        for slot, row in weights.items():
            for output, weight in enumerate(row):
                across, place = divmod(output, slicing.outputs_per_macro)
                own_tile = across * tiles_along_k + slot // spec.array.rows
                tile = group * tiles + own_tile
                macro = tile % spec.macro.count if spec.macro.count else tile
                for index, digit in enumerate(digits_of(slicing.weights, weight)):
                    first_line = (place * slices + index) * lines
                    sites = [CellSite(tile, macro, slot % spec.array.rows, first_line + i) for i in range(lines)]
                    first, now = self._column(digit, slicing.weights.full_scales[index], sites)
                    held[index, slot, output] = now
                    first_sizes[own_tile] += abs(first)
                    sizes[own_tile] += abs(now)
        compensates = spec.cells.compensate_drift
        return held, [
            first_sizes[t] / sizes[t] if compensates and first_sizes[t] * sizes[t] else 1 for t in range(tiles)
        ]

    def _column(self, digit: int, full_scale: int, sites: Sequence[CellSite]) -> tuple[int, int]:
        """Return the digit that a cell or a pair stands for in fixed point: as programmed, and at `cells.time`."""
        cells, slicing = self.spec.cells, self.spec.slicing
        if not self.spec.has_cell_effects:
            return digit << slicing.fraction_bits, digit << slicing.fraction_bits
        g_min, g_range = _f32(cells.g_min), cells.g_max - cells.g_min

        def cell(signed: int, site: CellSite) -> tuple[float, float]:
            return self._cell(_f32(g_min + _f32(max(_f32(signed / full_scale), 0) * _f32(g_range))), site)

        def fixed_point(g: float) -> int:
            steps = round(g * (full_scale * 2**slicing.fraction_bits / g_range))
            return max(-slicing.cell_limit, min(steps, slicing.cell_limit))

        first, now = cell(digit, sites[0])
        if len(sites) == 2:
            first_against, against = cell(-digit, sites[1])
        else:  # A lone cell is read against one at g_min, which drifts as the median cell does.
            drift = self.device("drift", (g_min, g_min), lambda _: 0.0) if cells.drift else 0.0
            first_against, against = cells.g_min, max(_f32(g_min + _f32(_f32(cells.drift) * drift)), 0)
        return fixed_point(first - first_against), fixed_point(now - against)

    def _cell(self, target: float, site: CellSite) -> tuple[float, float]:
        """Return a cell's conductance as programmed, and at `cells.time`. Errors add up unclipped."""
        spec, cells = self.spec, self.spec.cells
        if (forced := self._forced(site)) is not None:
            return _f32(forced), _f32(forced)

        def plus(total: float, effect: str, conductances: Sequence[float], *stream: int | str) -> float:
            def draw(name: str) -> float:
                key = self.stream_key(spec.seed, "programming", effect, self.layer, name, *stream)
                return float(normal(hash32(key, self._position(site.tile, site))))

            amount = getattr(cells, effect)
            return _f32(total + _f32(_f32(amount) * self.device(effect, conductances, draw))) if amount else total

        programmed = plus(target, "programming_error", [target])
        drifted = plus(programmed, "drift", [target, max(programmed, 0)])
        read = plus(drifted, "flicker_noise", [max(programmed, 0), max(drifted, 0)], spec.read_seed, repr(cells.time))
        mismatch = _f32(_f32(cells.mismatch) * float(normal(self._silicon_bits("mismatch", site))))
        factor = max(_f32(1 + mismatch), 0)
        return _f32(max(programmed, 0) * factor), _f32(max(read, 0) * factor)

    def _forced(self, site: CellSite) -> float | None:
        """Return a measured cell's conductance, or else a stuck one's. A fault map comes before random faults."""
        cells = self.spec.cells

        def entry(setting: float | str) -> float:
            table = array_of(setting).tolist()
            rows = table[site.macro] if isinstance(table[0][0], list) else table
            return float(rows[site.row][site.bit_line])

        if cells.conductances is not None and not math.isnan(measured := entry(cells.conductances)):
            return measured
        if cells.faults is not None and (fault := entry(cells.faults)):
            return cells.g_max if fault > 0 else cells.g_min
        uniform = self._silicon_bits("stuck", site) / 2**32
        return cells.g_max if uniform >= 1 - cells.stuck_high else cells.g_min if uniform < cells.stuck_low else None

    def _silicon_bits(self, effect: str, site: CellSite) -> int:
        """Draw for what is fixed when the chip is made. With `macro.count`, all layers share the same macros."""
        key = self.stream_key(self.spec.seed, "silicon", effect, "" if self.spec.macro.count else self.layer)
        return hash32(key, self._position(site.macro, site))

    def _position(self, tile_or_macro: int, site: CellSite) -> int:
        array = self.spec.array
        return (tile_or_macro * array.rows + site.row) * array.cols * self.spec.slicing.cells_per_column + site.bit_line
