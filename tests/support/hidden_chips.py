"""Random integer datapaths, and finding them again from their outputs."""

import random

import numpy as np

import hwsim
from hwsim.verify.identification import Evidence, explain
from hwsim.verify.identification.space import ROUNDINGS
from hwsim.verify.vectors import directed
from hwsim.verify.vectors.signals import RESULTS


def random_chip(seed):
    """A start that has only the formats, and the chip."""
    draw = random.Random(seed)
    a_bits, b_bits = draw.choice([(8, 8), (8, 8), (8, 4), (4, 4), (6, 5), (12, 8), (16, 16)])
    formats = {"inputs.format": f"{draw.choice(['int', 'int', 'uint'])}{a_bits}", "weights.format": f"int{b_bits}"}
    bits, modes = a_bits + b_bits, ("saturate", "wrap")
    hidden = {"tree.size": draw.choice([1, 1, 2, 3, 4, 8, 16])}
    if draw.random() < 0.3:
        hidden |= {"product.drop_bits": draw.randint(1, bits // 3), "product.rounding": draw.choice(ROUNDINGS)}
        bits -= hidden["product.drop_bits"]
    if draw.random() < 0.25:
        hidden |= {"product.bits": bits - draw.randint(1, 3), "product.overflow": draw.choice(modes)}
    if draw.random() < 0.5:
        hidden |= {"partial.bits": bits + draw.randint(0, 3), "partial.terms": draw.choice([4, 8, 16, 32])}
        hidden["partial.overflow"] = draw.choice(modes)
    hidden |= {"accumulator.bits": bits + draw.randint(0, 12), "accumulator.overflow": draw.choice(modes)}
    hidden |= {"bias.position": draw.choice(["first", "first", "last"]), "requantize.rounding": draw.choice(ROUNDINGS)}
    hidden |= draw.choice([{}, {}, {"requantize.double_rounding": True}, {"requantize.method": "float32"}])
    start = hwsim.accelerator("int8", formats)
    return start, hwsim.accelerator(start, hidden)


def measure(chip, cases):
    return [Evidence(case.on(chip.spec).solved()) for case in cases]


def recover(start, chip):
    """As a user would: the start's vectors, then those that each find asks for. Nothing here knows the chip's spec."""
    evidence = measure(chip, directed(start))
    found = explain(start.spec, evidence)
    for seed in (1, 2):
        evidence += measure(chip, [*found.vectors, *directed(found.accelerator, seed)])
        found = explain(found.accelerator.spec, evidence)
    return found


def mispredicted(found, chip, seed=99):
    """Of fresh directed vectors, made for either spec: (outputs that the find gets wrong, all)."""
    wrong = total = 0
    for case in (*directed(chip, seed), *directed(found, seed)):
        ours, theirs = (case.on(spec).solved().tensors for spec in (found.spec, chip.spec))
        differs = np.any([ours[name].stored != theirs[name].stored for name in RESULTS if name in ours], axis=0)
        wrong, total = wrong + int(differs.sum()), total + differs.size
    return wrong, total
