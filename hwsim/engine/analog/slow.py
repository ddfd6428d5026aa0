"""Programmed macros, with every output handed to the reference."""

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.engine.analog.macros import Macros, Readout
from hwsim.kernels.layout import Rows
from hwsim.reference.analog import Column, analog_dot


class ReferenceMacros:
    def __init__(self, macros: Macros) -> None:
        self.macros = macros
        self.tables = macros.tables.tolist()
        group_of = macros.slots // macros.spec.slicing.active_rows
        self.members = [np.flatnonzero(group_of == group) for group in range(macros.groups)]

    def run(self, a: Rows, keys: Array, start: Array, finish: Array, codes: Array, map_overflows: bool) -> Readout:
        macros, shape, dots = self.macros, codes.shape[1:], []
        given = [np.broadcast_to(x, shape) for x in (keys[..., None], start, finish)]
        for g, m, n in np.ndindex(shape):
            inputs = [a.data[a.batches[g] + a.rows[m] + a.ks[ks]].tolist() for ks in self.members]
            columns = [self._slices(g, group, n) for group in range(macros.groups)]
            dots.append(analog_dot(macros.spec, macros.shared, inputs, columns, *(int(x[g, m, n]) for x in given)))
            codes[:, g, m, n] = dots[-1].codes[: len(codes)]
        registers, counts = (np.array([dot[i] for dot in dots], np.int64).reshape(shape) for i in (0, 1))
        bits = max((dot.bits_needed for dot in dots), default=1)
        clipped, unmeasured = sum(dot.clipped for dot in dots), sum(dot.unmeasured for dot in dots)
        return Readout(registers, counts if map_overflows else None, int(counts.sum()), bits, clipped, unmeasured)

    def _slices(self, g: int, group: int, n: int) -> list[Column]:
        planes, found = self.macros.planes, []
        for digit in range(len(planes[0])):
            cells, far = (plane[digit, g, self.members[group], n].tolist() for plane in (planes[0], planes[-1]))
            *settings, table = (x[g, group, digit, n].item() for x in self.macros.columns)
            found.append(Column._make((cells, far, *settings, self.tables[table] if self.tables else ())))
        return found
