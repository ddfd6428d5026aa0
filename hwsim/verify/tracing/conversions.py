"""The conversions behind one output of an analog array."""

from typing import Any

import numpy as np

from hwsim.datapaths.analog.placement import Placement
from hwsim.verify.tracing.activity import check_output
from hwsim.verify.vectors.workload import Workload


def trace_conversions(workload: Workload, g: int, m: int, n: int) -> dict[str, Any]:
    """Each has its place, the ideal sum and the ADC's code, and how often the code's value counts."""
    check_output(workload, g, m, n)
    spec, sizes, row = workload.spec, workload.sizes, workload.numbered().part(rows=slice(m, m + 1))
    result, slicing, placement = row.sums(), spec.slicing, Placement(spec, workload.name, sizes.k, sizes.n)
    assert result.conversions is not None
    codes, sums, steps = result.conversions.codes()[g, 0, n], result.conversions.sums()[g, 0, n], []
    for group, step, digit in np.ndindex(codes.shape):
        site = placement.site(g * workload.is_grouped, group * slicing.active_rows, n, digit)
        weight = slicing.inputs.digits[step].weight * slicing.weights.digits[digit].weight
        steps.append(
            {"k": group * slicing.active_rows, **{key: int(x) for key, x in site._asdict().items()}}
            | {
                "pass": step,
                "slice": digit,
                "ideal": int(sums[group, step, digit]),
                "code": int(codes[group, step, digit]),
            }
            | {"weight": weight}
        )
    return {"layer": workload.name, "accumulator": int(result.stored[g, 0, n]), "conversions": steps}
