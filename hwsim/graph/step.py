"""What an operation is given when it runs, and what it leaves behind."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from hwsim.arith.arrays import Array
from hwsim.datapaths.plan import Latest, Plan
from hwsim.datapaths.result import Overflows, Result
from hwsim.engine.backend import Backend
from hwsim.engine.nonlinear.units import Unit
from hwsim.engine.tflite.operators import Operator
from hwsim.formats import QTensor
from hwsim.spec import Spec

T = TypeVar("T")


@dataclass(slots=True)
class Step:
    name: str
    spec: Spec
    """The spec with this node's layer rules applied."""
    backend: Backend
    first_sample: int
    packed: dict[Any, Any]
    """What the nodes have prepared, which the executor keeps from call to call."""
    size: int = 1
    """The samples in the batch."""
    known_bits: int | None = None
    """The widest sum that a watcher that only counts has seen in this layer. None if the watcher looks at the sums."""
    clipped: int = 0
    result: Result | None = None
    plan: Plan | None = None
    inputs: QTensor | None = None
    """A layer's plan and left operand, after any faults in their memories."""
    unit: Unit | None = None
    operator: tuple[Operator, tuple[Array, ...]] | None = None
    """The operator of TFLite's that ran, and its operands."""
    readout_overflows: int = 0
    region: Any = None
    """The `Rows` of the expert, or the turn of the `Loop`, that the node is part of."""

    @property
    def turn_name(self) -> str:
        """The node's name. From a loop's second turn on, it ends in @2, @3 and so on."""
        turn = getattr(self.region, "turn", 0)
        return f"{self.name}@{turn + 1}" if turn else self.name

    def kept(self, key: object, make: Callable[..., T], *arguments: object) -> T:
        """make(*arguments), which this node keeps from call to call while the key stays equal."""
        latest: Latest[T] = self.packed.get(self.name) or self.packed.setdefault(self.name, Latest())
        return latest.get(key, make, *arguments)

    @property
    def overflows(self) -> Overflows:
        return Overflows(self.result.sums.overflows | {"readout": self.readout_overflows} if self.result else {})

    def counts(self) -> dict[str, int]:
        """What happened in the whole batch. Overflows are under the names of their stages."""
        if (result := self.result) is None:
            return {"clipped": self.clipped}
        found = {
            "clipped": self.clipped,
            "readout": self.readout_overflows,
            "underflows": result.underflows or 0,
            "nans": result.nans,
            **result.sums.overflows,
        }
        if result.count_inexact:
            found.update(inexact=result.inexact or 0, outputs=result.held.size)
        if (adc := result.conversions) is not None:
            found.update(conversions=adc.count, adc_clipped=adc.clipped, unmeasured=adc.unmeasured)
        return found
