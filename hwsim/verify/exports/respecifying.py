"""Putting an export's operands on other hardware than they were made for."""

from typing import Any

from hwsim.datapaths import datapath_of
from hwsim.errors import OperandError
from hwsim.spec import Spec, load_spec
from hwsim.verify.vectors import Workload


def respecified(exported: Spec, hw: str | None, changes: dict[str, Any], layer: Workload | None = None) -> Spec:
    """Return another spec for an export's bits, with its rules for one of the export's layers."""
    spec = load_spec(hw or exported, changes)
    if layer is not None and layer.geometry is not None:
        is_batched = layer.sizes.g > 1 or layer.geometry.groups > 1
        spec = spec.for_layer(layer.name, "conv" if layer.is_grouped else "matmul" if is_batched else "linear")
        if layer.is_grouped and spec.convolution != exported.convolution:
            raise OperandError("the export's convolutions lie in another order along k; trace the model instead")
    for side in ("inputs", "weights"):
        was, now = (getattr(x, side) for x in (exported, spec))
        if (was.number_format.bits, was.block_size) != (now.number_format.bits, now.block_size):
            raise OperandError(f"the export's {side} are {was.format}, which {side}.format: {now.format} cannot take")
    if datapath_of(spec).dtype != datapath_of(exported).dtype:
        raise OperandError(
            f"the export is for a datapath with a {exported.accumulator_name} accumulator, and its vectors do not "
            "carry over between an integer datapath and a float one"
        )
    return spec
