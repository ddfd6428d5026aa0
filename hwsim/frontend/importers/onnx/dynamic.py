"""What ONNX Runtime's `quantize_dynamic` writes, as float layers on quantized operands."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from torch import Tensor

from hwsim.frontend.importers.ao.fake import dynamically_quantized
from hwsim.frontend.importers.onnx.nodes import OnnxNode, OnnxStep, operator

_QUANTIZER, _VALUES = "DynamicQuantizeLinear", "hwsim.DynamicQuantize"
# The float operator, and the axis of the weights' channels.
_LAYERS = {"MatMulInteger": ("MatMul", -1), "ConvInteger": ("Conv", 0)}


@operator(_VALUES)
def _quantize(node: OnnxNode) -> Tensor:
    return dynamically_quantized(node.tensor(), 0, 255)


def with_dynamic_layers(steps: Sequence[OnnxStep]) -> Iterator[OnnxStep]:
    """Replace each Mul that scales an integer layer's sums. The steps that it read are then left without a reader."""
    makers = {name: step for step in steps for name in step.outputs if name}
    for step in steps:
        yield from _layer_ending_in(step, makers) or [step]
        if step.op == _QUANTIZER and step.outputs:
            yield replace(step, op=_VALUES, outputs=(f"{step.outputs[0]}\0values",))


def _layer_ending_in(end: OnnxStep, makers: Mapping[str, OnnxStep]) -> list[OnnxStep] | None:
    """The pattern is Mul(Cast(layer(a, b, zero points)), Mul(a's scale, b's scale))."""
    match end.op, [makers.get(name) for name in end.inputs]:
        case "Mul", [OnnxStep(op="Cast", inputs=[sums]), OnnxStep(op="Mul", inputs=[_, _] as scales)]:
            layer = makers.get(sums)
        case _:
            return None
    if layer is None or layer.op not in _LAYERS or len(layer.inputs) != 4:
        return None
    (op, axis), a, b = _LAYERS[layer.op], *zip(layer.inputs[:2], scales, layer.inputs[2:], strict=True)
    a_is_dynamic, b_is_dynamic = (
        x[0] in makers and (makers[x[0]].op, makers[x[0]].outputs) == (_QUANTIZER, x) for x in (a, b)
    )
    if not a_is_dynamic:
        return None
    weights = f"{b[0] if b_is_dynamic else end.outputs}\0values"
    product = replace(layer, op=op, inputs=(f"{a[0]}\0values", weights), outputs=end.outputs)
    stored = replace(layer, op="DequantizeLinear", inputs=b, outputs=(weights,), attributes={"axis": axis})
    return [product] if b_is_dynamic else [stored, product]
