"""Encoding and decoding in numba. Each step is a short loop of its own over a chunk, so that it vectorizes."""

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.arith.jit import inlined, kernel
from hwsim.arith.self_check import SelfCheck
from hwsim.arith.tile import Shape, Tile
from hwsim.arith.vector import (
    across,
    any_negative,
    bit_length,
    down,
    equal,
    fill,
    less,
    load,
    maximum,
    minimum,
    peak,
    store,
    where,
    width,
)
from hwsim.arith.vector_floats import absolute, constant, first_float, mantissa_bits, minus, over, plus, times
from hwsim.formats.lookup import CHUNK, BlockLayout, Fields, Powers, Steps

# Indices are unsigned, or numba would test each one for counting from the end.
_index = np.uint64


@inlined
def _spread(scales: Array, layout: BlockLayout, first: int, count: int, out: Array) -> None:
    """The scales of `count` elements from `first` on."""
    blocks = -(-layout.length // layout.block)
    row, across = divmod(first, layout.inner)
    outer, along = divmod(row, layout.length)
    block, within = divmod(along, layout.block)
    at, done = outer * blocks + block, 0
    while done < count:
        if layout.inner == 1:
            run = rows = min(layout.block - within, layout.length - along, count - done)
            scale = scales[at]
            for i in range(run):
                out[_index(done + i)] = scale
        else:
            run, rows, start = min(layout.inner - across, count - done), 1, at * layout.inner + across
            for i in range(run):
                out[_index(done + i)] = scales[_index(start + i)]
        done, along, within, across = done + run, along + rows, within + rows, 0
        if along == layout.length:
            at, along, within = at + 1, 0, 0
        elif within == layout.block:
            at, within = at + 1, 0


@inlined
def _block_shift(shape: Shape, scales: Array, layout: BlockLayout) -> int:
    """If every tile lies in one block, the shift from an element's position to its scale's; otherwise 0."""
    if len(scales) <= 1:
        return 62
    is_regular = layout.inner == 1 and layout.length % layout.block == 0 and layout.block >= width(shape)
    return bit_length(fill(shape, layout.block - 1)) if is_regular and layout.block & (layout.block - 1) == 0 else 0


@inlined
def _nearest_codes(number: Tile, fields: Fields) -> Tile:
    """Ties to even, saturating.

    Adding an offset whose last place is the format's step makes the processor round, and leaves the significand
    in the sum's low bits.
    """
    least, dropped = constant(number, fields.least_normal), mantissa_bits(number) - fields.mantissa_bits
    magnitude = minimum(absolute(number), constant(number, fields.largest))
    exponent = maximum(magnitude & constant(number, np.inf), least)
    offset = exponent + (dropped << mantissa_bits(number))
    code = plus(magnitude, offset) - offset + ((exponent - least) >> dropped)
    return where(number & less(fill(number, fields.least_signed - 1), code), code | fields.sign, code)


@kernel
def encode_float(
    shape: Shape,
    x: Array,
    scales: Array,
    layout: BlockLayout,
    fields: Fields,
    first: int,
    end: int,
    spread: Array,
    out: Array,
) -> bool:
    """False if there is a NaN."""
    shift, seen = _block_shift(shape, scales, layout), fill(shape, 0)
    for start in range(first, end, CHUNK):
        count = min(CHUNK, end - start)
        if not shift:
            _spread(scales, layout, start, count, spread)
        for i in range(0, count, width(shape)):
            number = load(shape, x, start + i, 0, 1, count - i)
            if len(scales):
                number = over(
                    number, down(shape, scales, (start + i) >> shift, 0) if shift else across(shape, spread, i)
                )
            seen |= constant(shape, np.inf) - absolute(number)
            store(_nearest_codes(number, fields), out, start + i, 0, 1, count - i)
    return not any_negative(seen)


@kernel
def encode_under_powers(
    shape: Shape, x: Array, fields: Fields, powers: Powers, first: int, end: int, scales: Array, out: Array
) -> bool:
    """Blocks `first` to `end` with their scales, in one pass. Whole tiles fill a block. False if there is a NaN."""
    infinity, seen = constant(shape, np.inf), fill(shape, 0)
    for block in range(first, end):
        amax, start = fill(shape, 0), block * powers.block_size
        for at in range(start, start + powers.block_size, width(shape)):
            amax = maximum(amax, absolute(across(shape, x, at)))
        seen |= infinity - amax
        scale = times(peak(amax) & infinity, constant(shape, powers.factor))
        scale = minimum(maximum(scale, constant(shape, powers.least)), constant(shape, powers.most))
        scales[block] = first_float(scale)
        for at in range(start, start + powers.block_size, width(shape)):
            store(_nearest_codes(over(across(shape, x, at), scale), fields), out, at, 0, 1, width(shape))
    return not any_negative(seen)


@kernel
def decode_float(
    shape: Shape,
    codes: Array,
    scales: Array,
    layout: BlockLayout,
    fields: Fields,
    first: int,
    end: int,
    spread: Array,
    out: Array,
) -> bool:
    """False if there is an infinity or a NaN, whose values are then wrong."""
    dropped, hidden = mantissa_bits(shape) - fields.mantissa_bits, 1 << mantissa_bits(shape)
    least, sign, seen = constant(shape, fields.least_normal), constant(shape, -0.0), fill(shape, 0)
    top = (constant(shape, fields.largest) - least + hidden) >> dropped
    shift = _block_shift(shape, scales, layout)
    for start in range(first, end, CHUNK):
        count = min(CHUNK, end - start)
        if not shift:
            _spread(scales, layout, start, count, spread)
        for i in range(0, count, width(shape)):
            code = load(shape, codes, start + i, 0, 1, count - i)
            unsigned = code & (fields.sign - 1)
            is_positive, shifted = equal(code, unsigned), unsigned << dropped
            seen |= (top - unsigned) | where(is_positive, 0, unsigned - fields.least_signed)
            magnitude = where(shifted - hidden, minus(shifted + least, least), shifted + least - hidden)
            scale = down(shape, scales, (start + i) >> shift, 0) if shift else across(shape, spread, i)
            store(times(where(is_positive, magnitude, magnitude | sign), scale), out, start + i, 0, 1, count - i)
    return not any_negative(seen)


@kernel
def encode(
    x: Array,
    scales: Array,
    layout: BlockLayout,
    steps: Steps,
    first: int,
    end: int,
    quotients: Array,
    patterns: Array,
    buckets: Array,
    out: Array,
) -> int:
    """Negative if some number has no code. `patterns` is `quotients`, seen as integers."""
    shift, seen = np.uint64(steps.shift), 0
    low_bits = (np.uint64(1) << shift) - np.uint64(1)
    for start in range(first, end, CHUNK):
        count = min(CHUNK, end - start)
        numbers, codes = x[start:], out[start:]
        if len(scales):
            _spread(scales, layout, start, count, quotients)
        for i in range(count):
            quotients[_index(i)] = numbers[_index(i)] / quotients[_index(i)] if len(scales) else numbers[_index(i)]
        for i in range(count):
            # A quotient that underflowed must not pass for zero.
            is_lost = (patterns[_index(i)] << np.uint64(1) == 0) & (numbers[_index(i)] != 0)
            pattern = patterns[_index(i)] = patterns[_index(i)] | np.uint64(is_lost)
            buckets[_index(i)] = (pattern >> shift << np.uint64(1)) | np.uint64(pattern & low_bits != 0)
        if steps.probes == 0:
            for i in range(count):
                code = steps.buckets[buckets[_index(i)]]
                codes[_index(i)] = code
                seen |= code
            continue
        for i in range(count):
            buckets[_index(i)] = steps.buckets[buckets[_index(i)]]
        for probe in range(steps.probes - 1, -1, -1):
            for i in range(count):
                step = buckets[_index(i)]
                is_past = patterns[_index(i)] >= steps.starts[_index(step + (1 << probe))]
                buckets[_index(i)] = step + (np.int64(is_past) << probe)
        for i in range(count):
            code = steps.codes[buckets[_index(i)]]
            codes[_index(i)] = code
            seen |= code
    return seen


@kernel
def decode(
    codes: Array, scales: Array, layout: BlockLayout, table: Array, first: int, end: int, factors: Array, out: Array
) -> None:
    last = _index(len(table) - 1)
    for start in range(first, end, CHUNK):
        count = min(CHUNK, end - start)
        some, values = codes[start:], out[start:]
        _spread(scales, layout, start, count, factors)
        for i in range(count):
            values[_index(i)] = table[_index(some[_index(i)]) & last] * factors[_index(i)]


@kernel
def are_float32_powers(patterns: Array) -> bool:
    """Whether all of these float64 numbers are powers of two from 2**-127 to 2**127."""
    others = False
    for i in range(len(patterns)):
        pattern = patterns[_index(i)]
        others |= (pattern << 12 != 0) | (abs((pattern >> 52) - 1023) > 127)
    return not others


@kernel
def largest(patterns: Array, mask: Array, layout: BlockLayout, first: int, end: int, out: Array) -> None:
    """Without their signs, floats are ordered as their bit patterns are, with NaN above all."""
    blocks, inner, unsigned = -(-layout.length // layout.block), layout.inner, mask[0]
    outer, block = divmod(first, blocks)
    for at in range(first, end):
        start = (outer * layout.length + block * layout.block) * inner
        rows = min(layout.block, layout.length - block * layout.block)
        if inner == 1:
            most = out[at]
            for i in range(rows):
                most = max(most, patterns.dtype.type(patterns[_index(start + i)] & unsigned))
            out[at] = most
        else:
            for row in range(rows):
                for i in range(inner):
                    number = patterns.dtype.type(patterns[_index(start + row * inner + i)] & unsigned)
                    out[_index(at * inner + i)] = max(out[_index(at * inner + i)], number)
        outer, block = (outer + 1, 0) if block + 1 == blocks else (outer, block + 1)


CHECK = SelfCheck("float formats", encode_float, encode_under_powers, decode_float)
