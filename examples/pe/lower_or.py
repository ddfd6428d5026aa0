"""A PE with a lower-OR adder (Mahdiani et al., 2010): int8 by int8 into 24 bits. lower_or.sv is the same in Verilog.

hwsim run digits-resnet --plugin examples/pe/lower_or.py --set pe.model=lower_or --set accumulator.bits=24
"""

import hwsim

LOW_BITS = 4


def signed(code, bits):
    """The number that a two's complement code stands for."""
    return code - (code >> (bits - 1) << bits)


@hwsim.register_pe
def lower_or(acc, a, b):
    """The low bits are ORed, and send no carry to the high bits, which are added."""
    product = signed(a, 8) * signed(b, 8)
    low = (acc | product) & ((1 << LOW_BITS) - 1)
    high = (acc >> LOW_BITS) + (product >> LOW_BITS)
    return (high << LOW_BITS | low) & 0xFFFFFF
