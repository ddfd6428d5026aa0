"""Programs on disk: a safetensors file whose header holds the graph as JSON. Loading one runs no code."""

import dataclasses
import hashlib
import json
import math
import os
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from hwsim.arith.arrays import Array
from hwsim.datapaths.gather import Window
from hwsim.datapaths.timing import Gemm
from hwsim.engine.quant_params import QuantParams
from hwsim.errors import FileError, first_line
from hwsim.formats import Format, IntegerFormat, QTensor, get_format
from hwsim.formats.blocks import has_own_scale_rule
from hwsim.formats.multipliers import Multiplier, Stored, knows_formats
from hwsim.formats.scaling import ScaleRule
from hwsim.graph.executor import OPS
from hwsim.graph.layer import Layer
from hwsim.graph.program import Axis, Input, Node, Place, Program, Ref, refs
from hwsim.graph.torchao_rule import TorchaoRule
from hwsim.io import StrPath
from hwsim.io.writing import replacing
from hwsim.spec import Spec
from hwsim.spec.analog import BUILT_IN_DEVICES

VERSION = 1
KIND = "hwsim program"
MAX_HEADER_BYTES = 100_000_000
"""safetensors reads none that is longer."""
_KEY_DIGITS = 24
_BYTES_A_TENSOR = 128 + _KEY_DIGITS
_RECORDS: dict[str, Any] = {
    "Grid": QuantParams,
    **{cls.__name__: cls for cls in (Program, Input, Axis, Node, Ref, Layer, Gemm, Window, ScaleRule, TorchaoRule)},
}
"""The record classes, under the names that saved programs hold."""
_RECORD_NAMES = {cls: name for name, cls in _RECORDS.items()}


def check_holds_no_code(spec: Spec) -> None:
    for settings in (spec.flat(), *(dict(rule.settings) for rule in spec.layers)):
        if (device := settings.get("cells.model", "linear")) not in BUILT_IN_DEVICES:
            raise FileError(f"the device '{device}' is code, which a program cannot hold; save it on a built-in one")
        if (pe := settings.get("pe.model")) and not pe.is_built_in:
            raise FileError(
                f"the PE {pe} is Python code, which a program cannot hold; save it on the built-in PE, and set "
                "pe.model as it runs, or use a PE in Verilog"
            )


def _encode(value: Any, tensors: dict[str, Array]) -> Any:
    """Turn a value into JSON. Whatever JSON lacks becomes an object with one key, which names its type."""

    def each(items: Any) -> list[Any]:
        return [_encode(item, tensors) for item in items]

    name = _RECORD_NAMES.get(type(value), type(value).__name__)
    if isinstance(value, np.ndarray):
        array = np.asarray(value, order="C")
        key = _checksum("", {"": array})[:_KEY_DIGITS]  # A tensor that several nodes use is then stored once.
        tensors[key] = array
        return {"array": key}
    if isinstance(value, QTensor):
        blocks = [] if value.block is None else [value.block, value.tensor_scale]
        return {"QTensor": each([value.stored, value.format, value.scale, value.zero_point, *blocks])}
    if isinstance(value, Format):
        return {"Format": (dataclasses.replace(value, name="") if type(value) is IntegerFormat else value).name}
    if isinstance(value, Spec):
        check_holds_no_code(value)
        tables = {
            str(one): {key[:2]: table for key, (table, _) in dict(one.tables).items()}
            for one in value.multipliers
            if not knows_formats(one)
        }
        return {
            "Spec": value.to_dict(without_code=True) | ({"multipliers": _encode(tables, tensors)} if tables else {})
        }
    if _RECORDS.get(name) is type(value):
        fields = getattr(value, "_fields", None) or [field.name for field in dataclasses.fields(value)]
        return {name: {field: _encode(getattr(value, field), tensors) for field in fields}}
    if isinstance(value, dict):
        return {"dict": [each(pair) for pair in value.items()]}
    if isinstance(value, list | tuple):
        return each(value) if isinstance(value, list) else {"tuple": each(value)}
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    raise FileError(f"a program that holds a {name} cannot be saved")


def _decode(value: Any, tensors: dict[str, Array], scope: dict[str, Format]) -> Any:
    """A program's spec comes first, and leaves its formats in `scope` for the rest."""
    if isinstance(value, list):
        return [_decode(item, tensors, scope) for item in value]
    if not isinstance(value, dict):
        return value
    [(kind, content)] = value.items()
    if kind in _RECORDS:
        fields = {field: _decode(item, tensors, scope) for field, item in content.items()}
        return _RECORDS[kind](**fields | ({"place": Place(fields["place"])} if kind == "Node" else {}))
    if kind == "Spec":
        tables = _decode(content.pop("multipliers", {"dict": []}), tensors, scope)
        multipliers = tuple(Multiplier(name, Stored(by_formats)) for name, by_formats in tables.items())
        spec = Spec().model_copy(update={"multipliers": multipliers}).updated(content)
        scope |= spec.scope
        return spec
    builders: dict[str, Any] = {
        "array": tensors.__getitem__,
        "QTensor": lambda parts: QTensor.from_storage(*parts),
        "Format": lambda name: get_format(name, scope),
        "dict": dict,
        "tuple": tuple,
        "float": float,
    }
    return builders[kind](_decode(content, tensors, scope))


def _checksum(graph: str, tensors: dict[str, Array]) -> str:
    digest = hashlib.sha256(graph.encode())
    for key in sorted(tensors):
        digest.update(f"{key} {tensors[key].dtype.name} {tensors[key].shape}".encode())
        digest.update(tensors[key].reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def save_program(program: Program, path: StrPath) -> None:
    for node in program.nodes:
        for rule in (argument for argument in node.args if isinstance(argument, ScaleRule)):
            if has_own_scale_rule(rule.format):
                raise FileError(
                    f"{node.name} calls the scale rule of {rule.format} as it runs, and a file holds no code"
                )
    tensors: dict[str, Array] = {}
    graph = json.dumps(_encode(program, tensors), separators=(",", ":"))
    header = {"kind": KIND, "version": str(VERSION), "graph": graph, "sha256": _checksum(graph, tensors)}
    if len(json.dumps(header)) + _BYTES_A_TENSOR * len(tensors) > MAX_HEADER_BYTES:
        raise FileError(f"cannot write {path}: its graph and spec pass the limit of {MAX_HEADER_BYTES:,} bytes")
    with replacing(path) as scratch:
        mode = scratch.stat().st_mode
        try:
            save_file(tensors, scratch, header)
        except SafetensorError as error:
            raise FileError(f"cannot write {path}: {first_line(error)}") from error
        scratch.chmod(mode)  # safetensors would leave the file to its owner alone.


def is_program(path: StrPath) -> bool:
    """Whether the file is meant to be a saved program, whole or not."""
    if str(path).lower().endswith(".hwsim"):
        return True
    try:
        with safe_open(path, "numpy") as file:
            return (file.metadata() or {}).get("kind") == KIND
    except (OSError, SafetensorError):
        return False


def load_program(path: StrPath) -> Program:
    if not os.path.isfile(path):
        raise FileError(f"cannot read {path}: there is no such file")
    try:
        with safe_open(path, "numpy") as file:
            header = file.metadata() or {}
            if header.get("kind") != KIND:
                raise FileError(f"{path} is not a saved hwsim program")
            if header.get("version") != str(VERSION):
                raise FileError(
                    f"{path} is a program of version {header.get('version')}; this hwsim reads version {VERSION}"
                )
            tensors = {key: file.get_tensor(key) for key in file.offset_keys()}
    except (OSError, SafetensorError, TypeError, AttributeError, ValueError) as error:  # numpy lacks some types.
        raise FileError(f"{path} is damaged, or is not a saved hwsim program: {first_line(error)}") from error
    if _checksum(header.get("graph", ""), tensors) != header.get("sha256"):
        raise FileError(f"{path} is damaged: its contents do not match its checksum")
    try:
        return _checked(_decode(json.loads(header["graph"]), tensors, {}))
    except Exception as error:  # With a checksum that fits, another program or a later hwsim wrote it.
        raise FileError(f"{path} holds a program that this hwsim cannot run: {first_line(error)}") from error


def _checked(program: Program) -> Program:
    for index, node in enumerate(program.nodes, len(program.inputs)):
        if node.op not in OPS:
            raise ValueError(f"unknown operation '{node.op}'")
        if any(not 0 <= ref.index < index for ref in refs(node.args)):
            raise ValueError(f"{node.name} uses a value that does not come before it")
    return program
