# An example of a table of costs, from published figures for 45 nm. It shows the form; your process has other numbers.
# It leaves out the PEs' registers, wires, control, leakage and the SRAM's periphery.

# M. Horowitz, "Computing's energy problem (and what we can do about it)", ISSCC 2014.
# An 8-bit multiplication takes 0.2 pJ, and a 32-bit addition 0.1 pJ. We scale them by the widths.
mac: 1 pJ * (0.2 * input_bits * weight_bits / 64 + 0.1 * accumulator_bits / 32)
# 64 bits from an SRAM take 10 pJ at 8 KiB, 20 pJ at 32 KiB and 100 pJ at 1 MiB. The exponent is our fit to those.
sram_bit: 10 pJ * (sram_kib / 8) ^ 0.475 / 64
# 64 bits from DRAM take 1.3 to 2.6 nJ.
dram_bit: 1.3 nJ * 1 / 64

# W. Dally, "High-performance hardware for machine learning", NIPS 2015 tutorial.
# An 8-bit multiplier takes 282 µm², and a 32-bit adder 137 µm².
pe_area: 1 um2 * (282 * input_bits * weight_bits / 64 + 137 * accumulator_bits / 32)
# K. Mistry et al., "A 45nm logic technology with high-k + metal gate transistors", IEDM 2007.
# An SRAM cell takes 0.346 µm², and this entry is for a KiB.
sram_area: 0.346 um2 * 8192
