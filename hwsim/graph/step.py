"""What an operation is given when it runs, and what it leaves behind."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from hwsim.datapaths.result import Overflows, Result
from hwsim.engine.backend import Backend
from hwsim.engine.nonlinear.units import Unit
from hwsim.spec import Spec

_NO_OVERFLOWS = Overflows({})


@dataclass(slots=True)
class Step:
    name: str
    spec: Spec
    """The spec with this node's layer rules applied."""
    backend: Backend
    first_sample: int
    packed: dict[Any, Any]
    """The plans and non-linear units that the executor keeps from call to call."""
    size: int = 1
    """The samples in the batch."""
    known_bits: int = 0
    """The widest sum that the watcher has seen in this layer. It has no use for the width of a narrower one."""
    clipped: int = 0
    result: Result | None = None
    unit: Unit | None = None
    overflows: Overflows = _NO_OVERFLOWS

    def counts(self) -> Counter[str]:
        """What happened in the whole batch. Overflows are under the names of their stages."""
        found = Counter({"clipped": self.clipped, **self.overflows.by_stage})
        if (result := self.result) is not None:
            found.update(underflows=result.underflows or 0, nans=result.nans)
            if result.inexact is not None:
                found.update(inexact=result.inexact, outputs=result.held.size)
            if (adc := result.conversions) is not None:
                found.update(conversions=adc.count, adc_clipped=adc.clipped, unmeasured=adc.unmeasured)
        return found
