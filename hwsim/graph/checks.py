"""Whether a program and a spec suit each other: refusals, warnings and notes."""

import math
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from typing import Any

from hwsim.datapaths import datapath_of
from hwsim.engine import output
from hwsim.errors import ModelError, SpecError, suggest
from hwsim.formats import IntegerFormat, QTensor
from hwsim.formats.spans import element_of, is_cast
from hwsim.graph.cache import has_cache
from hwsim.graph.program import Node, Place, Program, leaves, refs, spec_of
from hwsim.graph.tflite import runs_tflite_operator
from hwsim.spec import Spec, stages
from hwsim.spec.conditions import Reader, choices_in, conditions_of, idle_in_spec, unmet_need
from hwsim.spec.faults import Site
from hwsim.spec.keys import as_typed
from hwsim.spec.pe_keys import by_entry
from hwsim.spec.rules import LayerRule, UserChoice
from hwsim.spec.sections import Approximation, RequantizeMethod, ZeroPoints

_NOTABLE_BIAS_ERROR = 1e-3
_NONLINEAR = ("activate", "look_up", "integer_softmax", "integer_norm")


def check_layer_rules(program: Program) -> None:
    """Refuse a layer rule that matches nothing, since a misspelt pattern would otherwise go unnoticed."""
    names = [node.name for node in program.nodes if node.place in (Place.ARRAY, Place.INTEGER)]
    in_float = [node.name for node in program.nodes if node.place is Place.FLOAT]
    for rule in program.spec.layers:
        if any(key.startswith("nonlinear.") for key, _ in rule.settings) and any(rule.matches(x, "") for x in in_float):
            continue
        if not rule.pattern.startswith("kind:") and not any(rule.matches(name, "") for name in names):
            endings = [name for name in names if name.endswith("." + rule.pattern)]
            hint = f"did you mean '*.{rule.pattern}'?" if endings else suggest(rule.pattern, names)
            raise SpecError(f"layers: no layer matches '{rule.pattern}'; {hint}")
    _check_faults_act(program)


def _check_faults_act(program: Program) -> None:
    spec, layers = program.spec, {node.name: node for node in program.layers}
    for key, value in (setting for rule in spec.layers for setting in rule.settings):
        if key == "protection.kv_memory" or (key == "faults" and f'"site": "{Site.KV_MEMORY}"' in str(value)):
            raise SpecError(
                "kv_memory is one memory for all layers, so set its faults and protection outside the rules"
            )
    for number, fault in enumerate(spec.fault_list, 1):
        reason = None
        if fault.site is Site.KV_MEMORY and not any(node.op == "extend_cache" for node in program.nodes):
            reason = "this network has no KV cache; activation_memory holds its keys and values"
        elif fault.layer is not None and fault.layer not in layers:
            reason = f"no layer is called '{fault.layer}'; {suggest(fault.layer, layers)}"
        elif fault.layer is not None and fault not in spec_of(program, layers[fault.layer]).fault_list:
            reason = f"{fault.layer} reads no {fault.site}, or a layer rule gives it other faults"
        if reason:
            raise SpecError(f"faults: fault {number}: {reason}")


def bias_warnings(program: Program) -> list[str]:
    return [*_misfit_biases(program), *_coarse_biases(program)]


def _coarse_biases(program: Program) -> list[str]:
    """Warn if rounding a quantized model's float biases moves a notable share of some layer's outputs."""
    worst = max(program.layers, key=lambda node: node.args[2].bias_error, default=None)
    if worst is None or (error := worst.args[2].bias_error) <= _NOTABLE_BIAS_ERROR:
        return []
    return [
        f"{worst.name}: its float bias is rounded to the accumulator's unit, which moves about {min(error, 1):.2%} "
        "of its outputs by one code; bias.position: output with requantize.readout_shift: -12 keeps it finer, "
        "as in the fake-quant preset"
    ]


def _misfit_biases(program: Program) -> list[str]:
    """Warn of the layers whose bias does not fit the register that takes it."""
    found = ((x.name, datapath_of(spec_of(program, x)).bias_misfit(x.args[2].array_bias)) for x in program.layers)
    misfits = [f"{name}: {misfit}" for name, misfit in found if misfit]
    others = f"; {len(misfits) - 1} more layers have such biases" if len(misfits) > 1 else ""
    return [f"{first}, and count as overflows{others}" for first in misfits[:1]]


def float32_notes(program: Program) -> list[str]:
    """Note the settings under which steps that the report lists as integer ones compute in float32."""
    specs = (spec_of(program, node) for node in program.nodes if node.place in (Place.ARRAY, Place.INTEGER))
    settings = dict.fromkeys(x for spec in specs for x in stages.float32_settings(spec))
    width = "float" if any(x.endswith("float64") for x in settings) else "float32"
    return [f"steps from codes to codes compute in {width} under {', '.join(settings)}"] if settings else []


def sparsity_notes(program: Program, misfits: Mapping[str, str]) -> list[str]:
    """Note the layers that a sparse array saves less on than it might. `misfits` says why weights miss its pattern."""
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
    """Warn if scales that fill the operands' formats give products that a float register cannot hold."""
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
    """Warn of layers that only the slow reference can run, unless that holds for the whole spec."""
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
            "nonlinear.method to or from tflite": spec.nonlinear.method is Approximation.TFLITE,
            "requantize.division": spec.requantize.division,
        }

    for node in program.nodes:
        old, new = spec_of(program, node), spec_of(changed, node)
        differences = [what for what, value in fixed(old).items() if value != fixed(new)[what]]
        if new.zero_points is ZeroPoints.UNSUPPORTED and old.zero_points is not ZeroPoints.UNSUPPORTED:
            differences.append("zero_points")
        is_in_float = node.place is Place.FLOAT and any(what.startswith("nonlinear.") for what in differences)
        if differences and (is_in_float or node.place in (Place.ARRAY, Place.INTEGER)):
            raise SpecError(f"changing {differences[0]} would change the codes of {node.name}; compile the model again")


def check_float_steps(program: Program) -> None:
    """Enforce `nonlinear.allow_float: false`: once values are codes, they stay codes until they leave the model."""
    has_rule = any("nonlinear.allow_float" in dict(rule.settings) for rule in program.spec.layers)
    if program.spec.nonlinear.allow_float and not has_rule:
        return
    quantized: set[int] = set()
    stray: dict[int, Node] = {}
    """Floats that came from codes, each with the last operation that made or moved them."""
    for index, node in enumerate(program.nodes, len(program.inputs)):
        sources = [] if node.op == "size" else [ref.index for ref in refs(node.args)]
        reads_codes = any(isinstance(leaf, QTensor) for leaf in leaves(node.args))
        if quantized.isdisjoint(sources) and node.place is not Place.CONVERSION and not reads_codes:
            continue
        quantized.add(index)
        earlier = next((stray[source] for source in sources if source in stray), None)
        if node.place is Place.ARRAY and node.args[2].grid is not None:
            _refuse_float64_scale(spec_of(program, node), node)
        if node.place is Place.FLOAT:
            _refuse_float(program, node)
        elif node.op == "dequantize" or (node.place is Place.ARRAY and node.args[2].grid is None):
            stray[index] = node
        elif earlier is not None and node.place is Place.CONVERSION:
            _refuse_float(program, earlier)
        elif earlier is not None:
            stray[index] = node if node.op in ("plain", "pad") else earlier


def _refuse_float64_scale(spec: Spec, node: Node) -> None:
    if spec.requantize.method is RequantizeMethod.FLOAT64 and not spec.nonlinear.allow_float:
        raise ModelError(
            f"{node.name} has requantize.method: float64, and nonlinear.allow_float is false; "
            f"set layers.{node.name}.requantize.method to multiplier"
        )


def _refuse_float(program: Program, node: Node) -> None:
    if not program.spec.for_layer(node.name, node.typed_kind).nonlinear.allow_float:
        raise ModelError(
            f"{node.name} ({node.label}) has no integer form here, and nonlinear.allow_float is false; "
            "write it with other operations, or allow it with a layer rule"
        )


def check_keys_act(program: Program) -> None:
    """Refuse the user's keys and layer rules that no step of the program obeys."""
    idle = _idle_in(program)
    for choice in program.spec.choices:
        if reason := idle(choice):
            raise SpecError(reason)


def check_sweep(points: Iterable[tuple[Spec, Mapping[str, Any], Spec]], compiled: Callable[[Spec], Program]) -> None:
    """Refuse a key that acts at no point. A point is a spec, the changes to it, and the spec that they give."""
    passed: set[UserChoice] = set()
    reasons: dict[UserChoice, str] = {}
    for base, changes, spec in points:
        idle = None
        for choice in choices_in(base, spec, changes):
            at_any_value = choice._replace(value=None)
            if passed & {at_any_value, at_any_value._replace(must_act=True)}:
                continue
            if not (reason := idle_in_spec(spec, choice)):
                try:
                    idle = idle or _idle_in(compiled(spec))
                except Exception:  # The sweep records this point's failure.
                    break
                reason = idle(choice)
            if reason:
                reasons.setdefault(at_any_value, reason)
            else:
                passed.add(at_any_value)
    for choice, reason in reasons.items():
        if not passed & {choice, choice._replace(must_act=True)}:
            raise SpecError(reason)


def _idle_in(program: Program) -> Callable[[UserChoice], str | None]:
    """Return a function that says why a choice does nothing in this program, or None if it may act."""
    nodes = [node for node in program.nodes if node.place is not Place.LAYOUT or node.op == "concatenate"]

    @cache
    def spec_at(node: Node) -> Spec:
        return program.spec.for_layer(node.name, node.typed_kind)

    def idle(choice: UserChoice) -> str | None:
        matched = [x for x in nodes if LayerRule(choice.pattern or "*", ()).matches(x.name, x.typed_kind)]
        if not choice.key:
            return None if matched else f"layers: no layer matches '{choice.pattern}'; leave that rule out"
        reader, needs = conditions_of(choice.key)
        readers = [node for node in matched if reader in _readers(program, node, spec_at(node))]
        if not readers:
            where = "that pattern matches none" if choice.pattern else "this network has none"
            is_idle = choice.must_act and program.layers
            return f"{choice} does nothing: it is for {reader.value}, and {where}; leave it out" if is_idle else None
        free = [node for node in readers if not (choice.must_act and _overriding_rule(program.spec, choice, node))]
        # A layer has only its own share of the faults, and none of the cache's.
        if free and (choice.key == "faults" or (choice.key.endswith("seed") and program.spec.draws_faults)):
            return None
        obeying = [x for x in map(spec_at, free) if by_entry(x.flat()).get(choice.key) == choice.value]
        if not obeying:
            return _overridden(program.spec, choice, readers[0])
        for need in needs if choice.must_act else ():
            if not (obeying := [spec for spec in obeying if need.holds(spec)]):
                return unmet_need(choice, need)
        return None

    return idle


def _overriding_rule(spec: Spec, choice: UserChoice, node: Node) -> str | None:
    """The pattern of the last rule that sets the key for this node, unless that is the choice's own."""
    rules = (rule for rule in reversed(spec.layers) if choice.key in by_entry(dict(rule.settings)))
    last = next((rule.pattern for rule in rules if rule.matches(node.name, node.typed_kind)), None)
    return None if last == choice.pattern else last


def _overridden(spec: Spec, choice: UserChoice, node: Node) -> str:
    value = by_entry(spec.for_layer(node.name, node.typed_kind).flat()).get(choice.key)
    found = f"layer {node.name} has {as_typed(value)}"
    if pattern := _overriding_rule(spec, choice, node):
        return (
            f"{choice} does nothing: layer rules override it everywhere ({found} by the rule '{pattern}'); "
            f"set layers.{pattern}.{choice.key}, or drop the rules with layers=null"
        )
    return f"{choice} does nothing: other settings replace it in every layer ({found}); set it in a layer rule"


def _readers(program: Program, node: Node, spec: Spec) -> set[Reader]:
    """Where in doubt, a step counts as a reader: a false refusal is worse than a missed one."""
    is_layer, is_on_codes = node.place is Place.ARRAY, node.place is Place.INTEGER
    grid = node.args[2].grid if is_layer else None
    requantizes = output.requantizes(spec, grid)
    terms = len(node.args[0]) if node.op == "weighted_sum" else node.op == "tflite_rescale"
    fmt, is_tflite = spec.outputs.number_format, runs_tflite_operator(node, spec)
    writes_outputs = (grid is not None and grid.format == fmt) or is_on_codes or node.op == "concatenate"
    reads = {
        Reader.ANY: True,
        Reader.LAYER: is_layer,
        Reader.WEIGHTS: node.kind in ("conv", "linear"),
        Reader.CONVOLUTION: node.kind == "conv",
        Reader.REQUANTIZER: requantizes,
        Reader.OUTPUTS: writes_outputs or spec.nonlinear.works_on_codes or not isinstance(fmt, IntegerFormat),
        Reader.ELEMENTWISE: is_on_codes
        and not is_tflite
        and node.op not in (*_NONLINEAR, "max_pool", "clamp_codes", "top_indices", "integer_kernel"),
        Reader.SUM: terms == 2,
        Reader.PRODUCT: node.op == "multiply",
        Reader.RESCALE: terms == 1,
        Reader.AVERAGE: is_on_codes and node.op in ("adaptive_average_pool", "reduce_sum"),
        Reader.WINDOW_AVERAGE: is_on_codes and node.op == "average_pool",
        Reader.QUANTIZER: node.op == "quantize" or terms == 1 or (grid is not None and not requantizes),
        Reader.NONLINEAR: node.op in _NONLINEAR,
        Reader.TABLE: node.op == "look_up" or (node.op in _NONLINEAR and spec.nonlinear.method is Approximation.TABLE),
        Reader.CACHE: node.kind == "matmul" and has_cache(program),
    }
    return {reader for reader, does in reads.items() if does}
