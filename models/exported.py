"""Reading the .pt2 files of torch.export without running code from them.

torch.export.load unpickles, loads compiled libraries, imports modules by name and pastes a file's strings into Python
source. So it never sees the user's file, but an archive that holds only raw tensors and a graph that has been checked.
"""

import ast
import importlib
import io
import json
import os
import re
import zipfile
from pathlib import Path
from typing import Any

import torch

from hwsim.errors import ModelError, first_line
from hwsim.frontend.isolation import muted
from hwsim.models.loaded import import_transformers

MAX_GROWTH_BYTES = 1 << 30
"""How much more a file may unpack to than its size. torch itself compresses nothing."""

_GRAPH, _SAMPLE_INPUTS = "models/model.json", "data/sample_inputs/model.pt"
_TENSOR_LISTS = "data/weights/model_weights_config.json", "data/constants/model_constants_config.json"
_HEADERS = "archive_format", "archive_version", "byteorder", ".data/version"
_RAW_TENSOR = re.compile(r"(weight|tensor)_\d+")
_OPERATOR = re.compile(
    r"torch\.ops\.(aten|prims|quantized_decomposed|torchao)\.(?!(from_file|save|_print)\.)\w+\.\w+"
    r"|torch\.ops\.higher_order\.(wrap_with_set_grad_enabled|wrap_with_autocast|cond)"
    r"|_operator\.(add|sub|mul|truediv|floordiv|mod|pow|neg|pos|eq|ne|lt|le|gt|ge|and_|or_|lshift|rshift)"
    r"|torch\._?sym_[a-z]+|math\.trunc"
)
_IDENTIFIER, _KEY, _UNQUOTED = re.compile(r"\w*"), re.compile(r"[\w.\-+@/ ]*"), re.compile(r"[^'\"\\\x00-\x1f]*")
_NODE_ARGUMENT = "nodes", "inputs", "arg"
"""Where a graph holds an operator's arguments, whose strings torch quotes properly."""
_ARITHMETIC = ast.Call, ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare, ast.IfExp, ast.Subscript
# What torch writes for a free length, and for a condition on the inputs' shapes.
_SHAPE_WORDS = {
    "Symbol", "Integer", "Float", "Rational", "Add", "Mul", "Pow", "Max", "Min", "Mod", "Abs", "And", "Or", "Not",
    "Equality", "Unequality", "LessThan", "GreaterThan", "StrictLessThan", "StrictGreaterThan", "true", "false",
    "FloorDiv", "CleanDiv", "CeilDiv", "PythonMod", "ModularIndexing", "Where", "CeilToInt", "FloorToInt", "TruncToInt",
    "RoundToInt", "RoundDecimal", "ToFloat", "TruncToFloat", "FloatPow", "PowByNatural", "FloatTrueDiv", "IntTrueDiv",
    "LShift", "RShift", "Identity", "IsNonOverlappingAndDenseIndicator", "OpaqueUnaryFn_sqrt", "floor", "ceiling",
    "L", "size", "stride", "storage_offset", "min", "max", "abs", "round", "int", "float", "inf", "math", "ceil",
    "trunc", "sqrt", "isnan", "torch", "sym_float", "sym_int", "sym_max", "sym_min", "_sym_sqrt",
}  # fmt: skip


class _CodeError(Exception):
    """The file holds something that only running code could load."""


def load_pt2(path: Path) -> torch.nn.Module:
    """Load a file that torch.export.save wrote."""
    try:
        with muted(), zipfile.ZipFile(path) as archive:
            _check_members(path, archive)
            program = torch.export.load(_without_code(path, archive))
            # torch checks shapes only if it has sample inputs, and reads nothing of them but their nesting.
            inputs: Any = program.call_spec.in_spec
            program.example_inputs = inputs.unflatten([0] * inputs.num_leaves)
            return program.module()
    except _CodeError as error:
        raise ModelError(
            f"{path} holds {error}, and loading that could run code; "
            "if you trust the file, return torch.export.load(...) from a function and give file.py:function"
        ) from None
    except ModelError:
        raise
    except Exception as error:
        reason = getattr(error, "strerror", None) or first_line(error)
        # torch logs the cause, and then raises an error that only points to the log.
        if "warnings above" in reason or isinstance(error, zipfile.BadZipFile | KeyError):
            reason = "it is damaged, uses unknown operators, or is not from this version's torch.export.save"
        raise ModelError(f"cannot load {path}: {reason}") from error


def _check_members(path: Path, archive: zipfile.ZipFile) -> None:
    members = archive.infolist()
    if sum(member.file_size for member in members) > os.path.getsize(path) + MAX_GROWTH_BYTES:
        raise ModelError(f"{path} unpacks to more than the limit of {MAX_GROWTH_BYTES >> 30} GiB above its size")
    # torch writes checksums unless told not to, but never compares them.
    if any(member.CRC for member in members) and (name := archive.testzip()):
        raise ModelError(f"{path} is damaged: {name!r} does not match its checksum")


def _without_code(path: Path, archive: zipfile.ZipFile) -> io.BytesIO:
    members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
    if "data/weights/model.pt" in members or "serialized_state_dict.pt" in archive.namelist():
        raise _CodeError("pickled weights, as older versions of torch saved them")
    if _GRAPH not in members and any(name.startswith("data/aotinductor/") for name in members):
        raise _CodeError("a compiled library")
    for member in members.values():
        del member.CRC  # Checked already; zipfile would refuse a file that was saved without checksums.
    documents = {name: json.loads(archive.read(members[name])) for name in (_GRAPH, *_TENSOR_LISTS)}
    copied = set(_HEADERS)
    for name in _TENSOR_LISTS:
        for tensor, entry in documents[name]["config"].items():
            if entry["use_pickle"] or not _RAW_TENSOR.fullmatch(entry["path_name"]):
                raise _CodeError(f"{tensor[:80]!r} as a pickled object")
            copied.add(f"{name.rpartition('/')[0]}/{entry['path_name']}")
    for document in documents.values():
        _check_strings(document, ())
    _register_what_it_uses(path, json.dumps(documents[_GRAPH]))
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as safe:
        safe.writestr(f"archive/{_SAMPLE_INPUTS}", b"")
        for name, document in documents.items():
            safe.writestr(f"archive/{name}", json.dumps(document))
        for name in copied:
            safe.writestr(f"archive/{name}", archive.read(members[name]))
    stream.seek(0)
    return stream


def _check_strings(value: Any, keys: tuple[str, ...]) -> None:
    """`keys` lead to the value in the JSON. Metadata is dropped on the way, but for module paths."""
    key = keys[-1] if keys else ""
    if isinstance(value, dict):
        for name, item in value.items():
            _require(_KEY, name, "the name")
            if name == "metadata" and key in ("nodes", "graph_module"):
                value[name] = {kept: str(item[kept]) for kept in item.keys() & {"nn_module_stack"}}
            else:
                _check_strings(item, (*keys, name))
    elif isinstance(value, list):
        for item in value:
            _check_strings(item, keys)
    elif not isinstance(value, str) or (key in ("as_string", "as_strings") and keys[-4:-1] == _NODE_ARGUMENT):
        return
    elif key in ("target", "as_operator"):
        _require(_OPERATOR, value, "the operator")
    elif key in ("expr_str", "guards_code"):
        _check_expression(value)
    elif key in ("in_spec", "out_spec"):
        _check_nesting(json.loads(value), _KEY if key == "in_spec" else _UNQUOTED)
    else:
        _require(_IDENTIFIER if key in ("name", "as_name", "forward_arg_names") else _UNQUOTED, value, "the name")


def _require(pattern: re.Pattern[str], text: str, what: str) -> None:
    if not pattern.fullmatch(text):
        raise _CodeError(f"{what} {text[:80]!r}")


def _check_expression(text: str) -> None:
    """Only arithmetic on lengths passes. Strings are restricted too, since sympy evaluates those."""

    def is_allowed(node: ast.AST) -> bool:
        if isinstance(node, ast.Name | ast.Attribute):
            word = node.id if isinstance(node, ast.Name) else node.attr
            return word in _SHAPE_WORDS or (isinstance(node, ast.Name) and bool(re.fullmatch(r"z?[su]f?\d+", word)))
        if isinstance(node, ast.Constant):
            return not isinstance(node.value, str | bytes) or bool(re.fullmatch(r"[\w.+\-/ ]*", str(node.value)))
        return not isinstance(node, ast.expr) or isinstance(node, _ARITHMETIC)

    _require(re.compile(r"[\w ()\[\]'.,+\-*/%<>=!&|]*", re.ASCII), text, "the expression")
    if not all(map(is_allowed, ast.walk(ast.parse(text, mode="eval")))):
        raise _CodeError(f"the expression {text[:80]!r}")


def _check_nesting(value: Any, pattern: re.Pattern[str]) -> None:
    """The description of nested inputs or outputs. An enum or a defaultdict there names a module to import."""
    if isinstance(value, str):
        if value in ("__enum__", "collections.defaultdict"):
            raise _CodeError("an enum or a defaultdict among its inputs or outputs")
        _require(pattern, value, "the key")
    elif isinstance(value, list):
        for item in value:
            _check_nesting(item, pattern)
    elif isinstance(value, dict):
        for key, item in value.items():
            holds_json = key == "context" and isinstance(item, str) and value.get("type") != "collections.namedtuple"
            _check_nesting([key, json.loads(item) if holds_json and "children_spec" in value else item], pattern)


def _register_what_it_uses(path: Path, graph: str) -> None:
    """A graph names its operators and output classes, but torch does not import their owners."""
    if "torch.ops.quantized_decomposed." in graph:
        importlib.import_module("torch.ao.quantization.fx._decomposed")
    if "torch.ops.torchao." in graph:
        importlib.import_module("torchao.quantization")
    if "transformers.modeling_outputs." in graph:
        import_transformers(str(path))
        importlib.import_module("transformers.modeling_outputs")
