"""How the kernels of the output stage see a tensor."""

from dataclasses import dataclass

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.arith.buffers import flat

# Where one setting serves a whole tensor, the tensor is cut into rows of this length.
_FLAT_COLS = 512


@dataclass(frozen=True)
class Rows:
    """A tensor seen as rows, so that settings which broadcast against it repeat on each or have their own."""

    shape: tuple[int, ...]
    count: int
    cols: int
    stride: int

    @classmethod
    def of(cls, x: Array, *settings: Array) -> "Rows":
        varied = np.broadcast_shapes(*(setting.shape for setting in settings))
        by_column = x.ndim > 0 and x.shape[-1] > 1 and np.prod(varied) == np.prod(varied[-1:]) > 1
        cols = x.shape[-1] if by_column else _FLAT_COLS
        return cls(x.shape, -(-x.size // cols), cols, 0 if by_column or np.prod(varied) == 1 else cols)

    def spread(self, setting: Array, dtype: type = np.int64) -> Array:
        if self.stride:
            return flat(np.broadcast_to(setting, self.shape), dtype)
        return flat(np.broadcast_to(setting.reshape(-1), self.cols), dtype)
