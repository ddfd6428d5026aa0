"""Combinations of settings that contradict each other, or that cannot be simulated exactly."""

from collections.abc import Iterator

from hwsim.arith.modes import Overflow, Rounding
from hwsim.formats import BlockFormat, IntegerFormat
from hwsim.formats.spans import least_normal
from hwsim.spec import stages
from hwsim.spec.analog import Compute
from hwsim.spec.analog_refusals import analog_refusals
from hwsim.spec.sections import (
    EXACT,
    Addend,
    BiasMethod,
    BiasPosition,
    Dataflow,
    Division,
    LayerSettings,
    Method,
    ZeroPoints,
)
from hwsim.spec.sparsity import has_zero

MAX_ROUNDED_TREE = 1 << 12


def refusals(spec: LayerSettings) -> Iterator[str]:
    for section in ("inputs", "weights", "outputs"):
        port = getattr(spec, section)
        if spec.zero_points is ZeroPoints.UNSUPPORTED and not port.rule.symmetric:
            yield f"zero_points: unsupported needs {section}.symmetric: true"
        if getattr(port, "flush_subnormals", False) and not least_normal(port.number_format):
            yield f"{section}.flush_subnormals: {port.format} has no subnormals"
        if getattr(port, "flush_subnormals", False) and spec.product.multiplier:
            yield f"{section}.flush_subnormals: a multiplier's table reads the codes, so let it flush them"
    for section in ("inputs", "weights"):
        port = getattr(spec, section)
        if isinstance(port.number_format, BlockFormat) and (port.power_of_two or port.granularity == "token"):
            yield f"{port.format} chooses its scales by its own rule, so {section} takes no power_of_two or token"
    if spec.product.multiplier:
        spec.product.multiplier.table(spec.inputs.number_format, spec.weights.number_format)  # It raises if unfit.
    for stage in ("product", "tree", "partial", "accumulator"):
        yield from (f"{stage}.{reason}" for reason in _of_one_stage(spec, stage))
    if spec.array.compute is Compute.ANALOG:
        yield from analog_refusals(spec)
    if spec.sparsity.is_on:
        yield from _of_sparsity(spec)
    yield from _of_the_fused_unit(spec)
    yield from _of_integers(spec) if stages.is_integer(spec) else _of_reals(spec)
    if spec.nonlinear.works_on_codes and not isinstance(spec.outputs.number_format, IntegerFormat):
        yield f"nonlinear.method: {spec.nonlinear.method} needs an integer outputs.format, not {spec.outputs.format}"
    if not spec.nonlinear.allow_float:
        yield from (f"nonlinear.allow_float is false, but {step} computes in float" for step in _float_steps(spec))


def _float_steps(spec: LayerSettings) -> Iterator[str]:
    if not spec.nonlinear.works_on_codes:
        yield "nonlinear.method: float"
    for section in ("inputs", "outputs"):
        if not isinstance(getattr(spec, section).number_format, IntegerFormat):
            yield f"{section}.format: {getattr(spec, section).format}"
    if spec.inputs.dynamic:
        yield "inputs.dynamic: true"
    if not stages.is_integer(spec):
        yield "a datapath with float registers, wide operands or scales by group"
    yield from stages.float32_settings(spec)


def _of_one_stage(spec: LayerSettings, stage: str) -> Iterator[str]:
    level = getattr(spec, stage)
    fmt = None if level.format in (None, EXACT) else level.format.meaning
    is_float = fmt is not None and fmt.float_fields is not None
    if isinstance(fmt, BlockFormat | IntegerFormat):
        yield f"format: {fmt} is no format for one register; for fixed point, set {stage}.bits and fraction_bits"
    if fmt is not None and not stages.has_known_rounding(fmt):
        yield f"format: {fmt} has its own encode, which takes float64 and so would round an exact sum twice"
    if fmt is None and level.overflow is Overflow.IEEE and stage != "tree":
        yield "overflow: an integer register has no infinity or NaN; use saturate, wrap or error"
    if fmt is not None and level.overflow is Overflow.WRAP:
        yield f"overflow: {fmt} cannot wrap; use ieee, saturate or error"
    if level.format is not None and getattr(level, "fraction_bits", None) is not None:
        yield f"fraction_bits belongs to {stage}.bits, not to {stage}.format"
    if level.flush_subnormals and not is_float:
        yield f"flush_subnormals needs a float as {stage}.format"
    if level.rounding is Rounding.STOCHASTIC and not is_float:
        yield f"rounding: only requantize.rounding can be stochastic, and sums in a float {stage}.format"
    elif level.rounding is Rounding.STOCHASTIC and fmt.mantissa_bits + level.random_bits > 50:  # type: ignore[union-attr]
        yield f"random_bits and the mantissa of {fmt} come to more than 50 bits"


def _of_sparsity(spec: LayerSettings) -> Iterator[str]:
    """A sparse array has the dense one's bits, so what it leaves out must add nothing, and move no other product."""
    sparsity = spec.sparsity
    key = "sparsity.pattern" if sparsity.pattern else "sparsity.skip"
    if spec.array.compute is Compute.ANALOG:
        yield f"{key} needs a digital array: in an analog one, a zero still takes a cell and adds to the noise"
    if spec.product.multiplier:
        yield f"{key} takes no product.multiplier, whose table may give a product for a zero"
    follows_rows = spec.array.dataflow is not Dataflow.OUTPUT_STATIONARY and not stages.has_blocks(spec)
    if spec.partial.bits is not None and spec.partial.terms is None and follows_rows:
        yield f"{key} changes which products share a column; set partial.terms to the slots of k in one partial sum"
    for side, is_sparse in (("weights", sparsity.pattern or sparsity.skips_weights), ("inputs", sparsity.skips_inputs)):
        if is_sparse and not has_zero(getattr(spec, side).number_format):
            yield f"sparsity needs zeros in the {side}, and {getattr(spec, side).format} has none"


def _of_the_fused_unit(spec: LayerSettings) -> Iterator[str]:
    fused, level = spec.fused, "accumulator" if spec.partial.bits is None else "partial"
    if fused.alignment_bits is None:
        return
    if spec.tree.format or spec.product.format or spec.product.multiplier:
        yield "a fused unit aligns exact products, so it takes no tree.format, product.format or product.multiplier"
    if getattr(stages.registers(spec), level).mantissa_bits is None:
        yield f"a fused unit rounds to a float, so it needs one as {level}.format; or set fused.alignment_bits to null"
    if fused.alignment_bits + 2 + (spec.tree.size + 1).bit_length() > 53:
        yield "fused.alignment_bits and the carries of tree.size products come to more than 53 bits"
    if stages.has_blocks(spec) and level == "accumulator" and fused.addend is Addend.EARLY:
        yield "a block's sum is scaled before it meets the accumulator; set partial.format, or fused.addend to late"


def _of_integers(spec: LayerSettings) -> Iterator[str]:
    for level in ("partial", "accumulator"):
        if (getattr(spec, level).bits or 0) > 64:
            yield f"{level}.bits: must be from 2 to 64 with integer operands, not {getattr(spec, level).bits}"
    if reason := stages.misplaced_point(spec):
        yield reason
    if spec.product.multiplier and spec.zero_points is ZeroPoints.SUBTRACT:
        yield "a multiplier's table is indexed by codes, so zero_points must be fold or unsupported, not subtract"
    is_float32_stage = spec.requantize.method is Method.FLOAT32 and spec.bias.position is BiasPosition.OUTPUT
    if spec.bias.method is not BiasMethod.INTEGER and not is_float32_stage:
        yield f"bias.method: {spec.bias.method} needs bias.position: output and requantize.method: float32"


def _of_reals(spec: LayerSettings) -> Iterator[str]:
    if spec.bias.method is not BiasMethod.INTEGER or spec.requantize.division is not Division.FLOAT64:
        yield "bias.method and requantize.division belong to integer datapaths; here, leave them integer and float64"
    if spec.product.drop_bits or (spec.product.bits and not spec.product.format):
        yield "product.drop_bits and product.bits belong to integer datapaths; here, set product.format"
    if spec.bias.position is BiasPosition.LAST:
        yield "bias.position: last belongs to integer datapaths; here, use first or output"
    if spec.tree.format and spec.tree.size > MAX_ROUNDED_TREE:
        yield f"tree.size: a tree that rounds has at most {MAX_ROUNDED_TREE} products"
    if spec.tree.format and spec.tree.size == 1:
        yield "tree.format does nothing while tree.size is 1"
    if spec.product.multiplier and not (spec.inputs.rule.symmetric and spec.weights.rule.symmetric):
        yield "this datapath subtracts zero points, but a multiplier's table reads codes; set inputs.symmetric: true"
    if stages.has_blocks(spec) and spec.convolution.order[-1] != "c":
        yield "blocks run along a convolution's channels, so convolution.order must end in c"
