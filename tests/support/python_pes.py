"""Python PEs for tests: imitations of built-in datapaths, and models of recorded RTL."""


def signed(code, bits):
    return code - (code >> (bits - 1) << bits)


def clamped(x, bits):
    return max(-(1 << (bits - 1)), min(x, (1 << (bits - 1)) - 1))


def shifted_to_even(x, shift):
    """x / 2^shift, to the nearest integer."""
    if shift <= 0:
        return x << -shift
    return (x + (1 << (shift - 1)) - 1 + (x >> shift & 1)) >> shift


def imitation(spec):
    """The PE of a plain integer datapath, with its adder tree, its accumulator's point and its overflow mode."""
    a_bits, b_bits = (port.number_format.bits for port in (spec.inputs, spec.weights))
    a_signed, b_signed = (port.number_format.min_value < 0 for port in (spec.inputs, spec.weights))
    bits, saturates = spec.accumulator.bits, spec.accumulator.overflow == "saturate"
    shift = spec.fraction_bits.exact_product - spec.fraction_bits.accumulator

    def product(a, b):
        return (signed(a, a_bits) if a_signed else a) * (signed(b, b_bits) if b_signed else b)

    def added(acc, addend):
        total = signed(acc, bits) + shifted_to_even(addend, shift)
        return clamped(total, bits) if saturates else total

    def one(acc, a, b):
        return added(acc, product(a, b))

    def tree(acc, a, b):
        total = 0
        for k in range(len(a)):
            total += product(a[k], b[k])
        return added(acc, total)

    return one if spec.tree.size == 1 else tree


def fp16_steps(code):
    """A finite fp16 number, in steps of 2^-24."""
    exponent, fraction = code >> 10 & 31, code & 1023
    magnitude = (fraction + 1024) << (exponent - 1) if exponent else fraction
    return -magnitude if code >> 15 else magnitude


def fp16_fma(acc, a, b):
    """IEEE 754's fused multiply-add, on integers of up to 81 bits. A NaN in acc or a keeps its payload."""
    sign, least, most = (a ^ b) & 0x8000, min(a & 0x7FFF, b & 0x7FFF), max(a & 0x7FFF, b & 0x7FFF)
    if acc & 0x7FFF > 0x7C00:
        return acc
    if most > 0x7C00:
        return a if a & 0x7FFF > 0x7C00 else 0x7E00
    if most == 0x7C00:
        return 0x7E00 if least == 0 or acc == sign ^ 0xFC00 else sign | 0x7C00
    if acc & 0x7FFF == 0x7C00:
        return acc
    total = (fp16_steps(acc) << 24) + fp16_steps(a) * fp16_steps(b)
    if total == 0:
        return acc & sign
    exponent = max(total.bit_length() - 35, 0)
    return (total < 0) << 15 | min((exponent << 10) + shifted_to_even(abs(total), 24 + exponent), 0x7C00)


def _fp32_steps(code):
    """A finite fp32 number in steps of 2^-149, or 0 for a subnormal one."""
    exponent = code >> 23 & 255
    return (1 - 2 * (code >> 31)) * (code & 0x7FFFFF | 1 << 23) << (exponent - 1) if exponent else 0


def x86_fma(acc, a, b):
    """One step of VDPBF16PS, on fp32 codes. A NaN goes on quietened: an operand's before the accumulator's."""
    infinity, sign = 0x7F800000, (a ^ b) & 1 << 31
    for code in (a, b, acc):
        if code & 0x7FFFFFFF > infinity:
            return code | 1 << 22
    if infinity in (a & infinity, b & infinity):
        is_invalid = not (a & infinity and b & infinity) or acc == sign ^ 0xFF800000
        return 0xFFC00000 if is_invalid else sign | infinity
    if acc & infinity == infinity:
        return acc
    total = (_fp32_steps(acc) << 149) + _fp32_steps(a) * _fp32_steps(b)
    if total == 0:
        return acc & sign
    shift = total.bit_length() - 24
    code = ((shift - 149) << 23) + shifted_to_even(abs(total), shift)
    return (total < 0) << 31 | (min(code, infinity) if code >> 23 > 0 else 0)


def vdpbf16ps(acc, a, b):
    return x86_fma(x86_fma(acc, a[1] << 16, b[1] << 16), a[0] << 16, b[0] << 16)


def e4m3_steps(code):
    """In steps of 2^-9."""
    exponent, fraction = code >> 3 & 15, code & 7
    magnitude = (fraction + 8) << (exponent - 1) if exponent else fraction
    return -magnitude if code >> 7 else magnitude


class MxDot:
    """Sums mxfp8 products exactly in a state with 50 fraction bits, and rounds once to 48 bits with 4."""

    SPARE_BITS = 46

    def start(self, code):
        return signed(code, 48) << self.SPARE_BITS

    def step(self, state, a, b, a_scale, b_scale):
        return state + (self.dot(a, b) << (32 + a_scale + b_scale - 254))

    def dot(self, a, b):
        total = 0
        for x, y in zip(a, b):  # noqa: B905
            total += e4m3_steps(x) * e4m3_steps(y)
        return total

    def finish(self, state):
        return clamped(shifted_to_even(state, self.SPARE_BITS), 48)


def by_group(acc, a, b, a_scale, b_scale):
    """int8 by int4, whose groups have float32 scales that are powers of two. acc has 8 fraction bits."""
    total = signed(a[0], 8) * signed(b[0], 4) + signed(a[1], 8) * signed(b[1], 4)
    return acc + (total << (8 + (b_scale >> 23) - 127)) + a_scale


def tiny_tpu(acc, a, b):
    product = clamped((signed(a, 16) * signed(b, 16) + 128) >> 8, 16)
    return clamped(signed(acc, 16) + product, 16)


def mul16s_hdg(acc, a, b):
    return acc + signed(a & ~1, 16) * signed(b & ~1, 16)
