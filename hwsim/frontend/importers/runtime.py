"""What the runtime check needs from the runtime of a quantized model."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from hwsim.arith.arrays import Array


class RuntimeTensor(NamedTuple):
    """A quantized activation, in the runtime's own layout and integer type."""

    name: str
    codes: Array
    scale: float
    zero_point: int = 0


class RuntimeLayer(NamedTuple):
    """One call of a layer that takes and gives floats, and quantizes inside."""

    name: str
    inputs: Array
    outputs: Array


class RuntimeResult(NamedTuple):
    outputs: Sequence[Array]
    """The model's results, in the order, layout and types in which the imported module returns them."""
    tensors: Sequence[RuntimeTensor]
    layers: Sequence[RuntimeLayer] = ()


class Runtime(NamedTuple):
    """An imported module gives one from its method `runtime()`, or raises a NoSourceError that says why it cannot."""

    name: str
    preset: str
    """The preset that is meant to give this runtime's bits."""
    run: Callable[[Sequence[Array]], RuntimeResult]
    """It takes the module's inputs in order, for one sample or for the batch size that the model fixes."""
    caveat: str = ""
    """The likely reason for a difference that no setting removes."""
    other_presets: Sequence[str] = ()
    epsilon: float = 0.0
    """The epsilon of its activations' float type, if that is coarser than float32."""
