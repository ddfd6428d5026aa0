"""A systolic array with faults, register by register and cycle by cycle. It shares nothing with hwsim."""

import numpy as np


def clocked_matmul(a, b, c, dataflow, rows, cols, faults, accumulator_bits=32):
    """a @ b + c of int8 matrices, with saturating sums. `faults` are a spec's, with explicit PEs and bits."""
    widths = {"input": 8, "weight": 8, "product": 16, "sum": accumulator_bits}
    limit, clock = 1 << accumulator_bits - 1, 0

    def held(site, x, only=True):
        """What the registers of this site hold in this cycle."""
        x = x.copy()
        for fault in sorted(faults, key=lambda fault: fault["kind"] != "flip"):
            at, bit = tuple(fault["pe"]), 1 << fault["bit"]
            if (
                fault["site"] == site
                and fault.get("cycle", clock) == clock
                and (only is True or fault["kind"] != "flip")
            ):
                x[at] = {"flip": x[at] ^ bit, "stuck_0": x[at] & ~bit, "stuck_1": x[at] | bit}[fault["kind"]]
        half = 1 << widths[site] - 1
        return (x + half) % (2 * half) - half

    def skewed(stream, step):
        """Lane i gets its element `step` i cycles late."""
        return [lane[step - i] if 0 <= step - i < len(lane) else 0 for i, lane in enumerate(stream)]

    def tile(x, row, col, height, width):
        part = x[row : row + height, col : col + width]
        return np.pad(part, [(0, height - part.shape[0]), (0, width - part.shape[1])])

    out, (r, col) = np.array(c, np.int64), np.indices((rows, cols))
    zeros = np.zeros((rows, cols), np.int64)
    if dataflow == "os":
        depth = a.shape[1]
        for n in range(0, b.shape[1], cols):
            for m in range(0, len(a), rows):
                x, w, total, first = zeros, zeros, zeros, held("sum", tile(out, m, n, rows, cols), only="stuck")
                for step in range(depth + rows + cols - 2):
                    x = held("input", np.column_stack([skewed(tile(a, m, 0, rows, depth), step), x[:, :-1]]))
                    w = held("weight", np.vstack([skewed(tile(b, 0, n, depth, cols).T, step), w[:-1]]))
                    k = step - r - col
                    added = np.clip(np.where(k == 0, first, total) + held("product", x * w), -limit, limit - 1)
                    total, clock = held("sum", np.where((k >= 0) & (k < depth), added, total)), clock + 1
                view = out[m : m + rows, n : n + cols]
                view[...] = total[: len(view), : view.shape[1]]
        return out

    stays, moves, staying, moving, sums = (
        (b, a, "weight", "input", out) if dataflow == "ws" else (a.T, b.T, "input", "weight", out.T)
    )
    for n in range(0, stays.shape[1], cols):
        for k in range(0, len(stays), rows):
            x = w = total = zeros
            before, count = tile(sums, 0, n, len(sums), cols), len(moves)
            for step in range(-rows, count + rows + cols - 2):
                w = held(staying, w)
                x = held(moving, np.column_stack([skewed(tile(moves, 0, k, count, rows).T, step), x[:, :-1]]))
                above = np.vstack([skewed(before.T, step), total[:-1]])
                total = held("sum", np.clip(above + held("product", x * w), -limit, limit - 1))
                for lane in range(min(cols, sums.shape[1] - n)):
                    if 0 <= (row := step - (rows - 1) - lane) < count:
                        sums[row, n + lane] = total[-1, lane]
                if step < 0:
                    w = np.vstack([tile(stays, k, n, rows, cols)[-1 - (step + rows)], w[:-1]])
                clock += 1
    return out
