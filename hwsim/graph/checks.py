"""Whether a program and a spec suit each other."""

import math
from collections.abc import Mapping

from hwsim.datapaths import datapath_of
from hwsim.errors import SpecError, suggest
from hwsim.formats.spans import element_of, is_cast
from hwsim.graph.executor import spec_of
from hwsim.graph.program import Place, Program
from hwsim.spec import Spec, stages
from hwsim.spec.sections import ZeroPoints

_NOTABLE_BIAS_ERROR = 1e-3


def check_layer_rules(program: Program) -> None:
    """A pattern that matches nothing is a slip that would otherwise pass for a result."""
    names = [node.name for node in program.nodes if node.place in (Place.ARRAY, Place.INTEGER)]
    in_float = [node.name for node in program.nodes if node.place is Place.FLOAT]
    for rule in program.spec.layers:
        if any(key.startswith("nonlinear.") for key, _ in rule.settings) and any(rule.matches(x, "") for x in in_float):
            continue
        if not rule.pattern.startswith("kind:") and not any(rule.matches(name, "") for name in names):
            endings = [name for name in names if name.endswith("." + rule.pattern)]
            hint = f"did you mean '*.{rule.pattern}'?" if endings else suggest(rule.pattern, names)
            raise SpecError(f"layers: no layer matches '{rule.pattern}'; {hint}")


def bias_warnings(program: Program) -> list[str]:
    return [*_misfit_biases(program), *_coarse_biases(program)]


def _coarse_biases(program: Program) -> list[str]:
    """One line if rounding a quantized model's float biases moves a notable share of some layer's outputs."""
    worst = max(program.layers, key=lambda node: node.args[2].bias_error, default=None)
    if worst is None or (error := worst.args[2].bias_error) <= _NOTABLE_BIAS_ERROR:
        return []
    return [
        f"{worst.name}: its float bias is rounded to the accumulator's unit, which moves about {min(error, 1):.2%} "
        "of its outputs by one code; bias.position: output with requantize.readout_shift: -12 keeps it finer, "
        "as in the fake-quant preset"
    ]


def _misfit_biases(program: Program) -> list[str]:
    """One line on the layers whose bias does not fit the register that takes it, if there are any."""
    found = ((x.name, datapath_of(spec_of(program, x)).bias_misfit(x.args[2].array_bias)) for x in program.layers)
    misfits = [f"{name}: {misfit}" for name, misfit in found if misfit]
    others = f"; {len(misfits) - 1} more layers have such biases" if len(misfits) > 1 else ""
    return [f"{first}, and count as overflows{others}" for first in misfits[:1]]


def float32_notes(program: Program) -> list[str]:
    """One line on the settings under which steps from codes to codes, listed as integer ones, compute in float32."""
    specs = (spec_of(program, node) for node in program.nodes if node.place in (Place.ARRAY, Place.INTEGER))
    settings = dict.fromkeys(x for spec in specs for x in stages.float32_settings(spec))
    return [f"steps from codes to codes compute in float32 under {', '.join(settings)}"] if settings else []


def sparsity_notes(program: Program, misfits: Mapping[str, str]) -> list[str]:
    """On the layers that a sparse array saves less on than it might. `misfits` says why weights miss its pattern."""
    notes, folded = list[str](), list[str]()
    for node in program.layers:
        spec = spec_of(program, node)
        if node.name in misfits and not notes:
            others = f"; so do {', '.join(name for name in misfits if name != node.name)}" * (len(misfits) > 1)
            notes.append(f"{node.name} runs without the {spec.sparsity.pattern} pattern ({misfits[node.name]}){others}")
        if spec.sparsity.skips_inputs and datapath_of(spec).folds_zero_points and node.args[2].zero_points[0] != 0:
            folded.append(node.name)
    if folded:
        notes.append(
            f"{len(folded)} layers, {folded[0]} first, fold their inputs' zero point, so they skip the code 0 and not "
            "the value 0; set zero_points: subtract"
        )
    return notes


def range_warnings(program: Program) -> list[str]:
    """One line if scales that fill the operands' formats give products that a float register cannot hold."""
    for node in program.layers:
        spec = spec_of(program, node)
        formats = [element_of(port.number_format) for port in (spec.inputs, spec.weights)]
        sizes = [1.0 if is_cast(fmt) else fmt.full_scale for fmt in formats]
        product, has_blocks = math.prod(sizes) / spec.inputs.headroom / spec.weights.headroom, stages.has_blocks(spec)
        for stage in ("product", "tree", "partial", "accumulator")[: 4 - has_blocks]:
            fmt = getattr(getattr(spec.registers, stage), "format", None)
            if fmt is not None and 4 * product > fmt.max_value and max(sizes) > 1:
                advice = "use a wider format there" if has_blocks else "set inputs.headroom or weights.headroom"
                limits = f"scaled products reach {product:g}, and the {fmt} {stage} register {fmt.max_value:g}"
                return [f"{node.name}: {limits}; {advice}"]
    return []


def slow_path_warnings(program: Program) -> list[str]:
    """For layers whose rules leave only the reference, where the spec itself does not."""
    first_layers = {
        datapath_of(spec_of(program, node)).slow_path_warning: node.name for node in reversed(program.layers)
    }
    return [
        f"{name}: {warning}"
        for warning, name in first_layers.items()
        if warning not in (None, datapath_of(program.spec).slow_path_warning)
    ]


def check_same_codes(program: Program, changed: Program) -> None:
    """Scales and codes were fixed at compile time; another spec must have chosen the same."""

    def fixed(spec: Spec) -> dict[str, object]:
        datapath = datapath_of(spec)
        return {
            "inputs": spec.inputs,
            "weights": spec.weights,
            "outputs": spec.outputs,
            "between an integer datapath and a float one": datapath.dtype,
            "the bias's unit (product.drop_bits, fraction_bits, readout_shift)": datapath.bias_fraction_bits,
            "bias.position": datapath.takes_bias,
            "bias.method": spec.bias.method,
            "nonlinear.method between float and integers": spec.nonlinear.works_on_codes,
            "requantize.division": spec.requantize.division,
        }

    for node in program.nodes:
        old, new = spec_of(program, node), spec_of(changed, node)
        differences = [what for what, value in fixed(old).items() if value != fixed(new)[what]]
        if new.zero_points is ZeroPoints.UNSUPPORTED and old.zero_points is not ZeroPoints.UNSUPPORTED:
            differences.append("zero_points")
        is_in_float = node.place is Place.FLOAT and new.nonlinear.works_on_codes != old.nonlinear.works_on_codes
        if differences and (is_in_float or node.place in (Place.ARRAY, Place.INTEGER)):
            raise SpecError(f"changing {differences[0]} would change the codes of {node.name}; compile the model again")
