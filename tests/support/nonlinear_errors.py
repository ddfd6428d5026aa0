"""The non-linear unit against torch's functions in float64."""

from functools import partial

import numpy as np
import torch
from torch.nn import functional

from hwsim.engine.backend import backend_named
from hwsim.engine.nonlinear import settings
from hwsim.engine.nonlinear.units import Unit
from hwsim.engine.quant_params import QuantParams
from hwsim.formats import IntegerFormat

FUNCTION = backend_named("vector").function
ROW = 256
REAL = {
    "gelu": functional.gelu,
    "silu": functional.silu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "softmax": partial(torch.softmax, dim=-1),
    "layer_norm": partial(functional.layer_norm, normalized_shape=[ROW], eps=1e-5),
    "rms_norm": partial(functional.rms_norm, normalized_shape=[ROW], eps=1e-5),
}


def largest_error(unit, name):
    """With 16-bit inputs over ±8. Activations get every code; the rest, normal rows with σ from 0.25 to 4."""
    source = QuantParams.whole(IntegerFormat(16), 8 / 32768)
    target = QuantParams.whole(IntegerFormat(16), (1 if name in ("sigmoid", "tanh", "softmax") else 8) / 32767)
    rows = np.random.default_rng(0).normal(size=(1000, ROW)) * np.geomspace(0.25, 4, 1000)[:, None]
    x = np.clip(np.rint(rows / source.unit), source.low, source.high).astype(np.int16)
    if name == "softmax":
        programmed = settings.softmax(unit, source, target, False, FUNCTION)
    elif name.endswith("norm"):
        programmed = settings.norm(unit, source, target, name == "layer_norm", np.ones(ROW), np.zeros(ROW), 1e-5)
    else:
        programmed = settings.activation(unit, name, 1, source, target, FUNCTION)
        x = settings.inputs_of(source).astype(np.int16)
    exact = REAL[name](torch.from_numpy(x * source.unit)).numpy()
    return float(np.abs(Unit(programmed, source, target)(x)[0] * target.unit - exact).max())
