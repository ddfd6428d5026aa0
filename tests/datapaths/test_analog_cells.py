"""Cell programming in numpy against the reference, which programs one cell at a time."""

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from hwsim.arith.random import stream_key
from hwsim.datapaths.analog import cells
from hwsim.datapaths.analog.devices import device_named
from hwsim.datapaths.analog.placement import Placement
from hwsim.errors import SpecError
from hwsim.reference.cells import CellProgrammer
from hwsim.spec import Spec

ROWS, COLS, MACROS = 2, 4, 3
# Errors are large, so that cells clip at 0 and at the fixed-point limit.
AMOUNTS = {
    "programming_error": (0.3, 7),
    "drift": (0.1, 3),
    "flicker_noise": (1, 30),
    "mismatch": (0.05, 1),
    "stuck_low": (0.2, 0.5),
    "stuck_high": (0.2, 0.5),
}


@st.composite
def specs(draw):
    def pick(*options):
        return draw(st.sampled_from(options))

    rng, mapping = np.random.default_rng(pick(*range(50))), pick("differential", "offset", "twos_complement", "xnor")
    count = pick(None, MACROS)
    shape = (*pick((), (count,) if count else ()), ROWS, COLS * (2 if mapping in ("differential", "xnor") else 1))
    own = {key: pick(0, *amounts) for key, amounts in AMOUNTS.items()} | {
        "model": pick("pcm", "linear", "rram"),
        "g_min": pick(0.1, 0, 7.3),
        "g_max": pick(25, 40.1),
        "time": pick(3600, 0),
        "compensate_drift": pick(True, False),
        "faults": pick(None, rng.choice([-1, 0, 0, 0, 1], shape)),
        "conductances": pick(None, np.where(rng.random(shape) < 0.25, rng.uniform(0, 200, shape), np.nan)),
    }
    macro = {"count": count, "mapping": mapping, "cell_bits": None if mapping == "xnor" else pick(None, 2)}
    try:
        return Spec().updated(
            {
                "array": {"compute": "analog", "rows": ROWS, "cols": COLS},
                "weights.format": pick("int4", "uint3", "int8", "binary"),
                "macro": macro | {"effects": pick(True, True, True, False)},
                "cells": own,
                "seed": pick(0, 5),
                "read_seed": pick(0, 9),
            }
        )
    except SpecError:
        assume(False)


def one_cell_device(spec):
    def effect(name, conductances, normal):
        arrays = (np.float32([g]) for g in conductances)
        added = getattr(device_named(spec.cells.model), name)(spec.cells, *arrays, lambda x: np.float32([normal(x)]))
        return np.float32(added).item()

    return effect


@settings(max_examples=60)
@given(specs(), st.sampled_from([(0, 1), (0, 0)]), st.sampled_from([1, 1 << 19]), st.integers(0, 99))
def test_programmed_cells_equal_the_reference(spec, groups, piece, seed):
    """The weights fill two tiles each way, and leave a slot idle."""
    slots, outputs, (low, high) = [1, 3], spec.slicing.outputs_per_macro + 1, spec.slicing.weights.range
    b = np.random.default_rng(seed).integers(low, high + 1, (len(groups), len(slots), outputs))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cells, "_PIECE", piece)
        found, compensation = cells.program(Placement(spec, "fc", 4, outputs), b, np.array(slots), np.array(groups))
    reference = CellProgrammer(spec, "fc", one_cell_device(spec), stream_key)
    for g, group in enumerate(groups):
        digits, factors = reference.program(dict(zip(slots, b[g].tolist(), strict=True)), group)
        assert {(i, slots[k], n): x for (i, k, n), x in np.ndenumerate(found[:, g])} == digits
        assert compensation[g].tolist() == factors
