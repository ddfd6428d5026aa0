"""Reading an ONNX file's tensors, functions and node names, trusting none of the sizes and paths in it."""

import math
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import ModelProto, NodeProto, TensorProto, inliner, numpy_helper

from hwsim.arith.arrays import Array
from hwsim.errors import FileError, ModelError, first_line
from hwsim.frontend.importers.interpreter import dotted

MAX_BYTES = 1 << 31
_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE)
_SCOPES_KEY = "pkg.torch.onnx.name_scopes"
_ADDED_BY_QUANTIZING = re.compile(r"_(quant|(Q|Deq)uantizeLinear)$")
MAX_NODES = 1 << 20
MAX_DEPTH = 64


def load_proto(source: Any) -> tuple[ModelProto, Path | None]:
    """Load a path, a ModelProto or qonnx's ModelWrapper. The path comes back too, to find external data by."""
    if not isinstance(source, str | os.PathLike):
        model = getattr(source, "model", source)
        if not isinstance(model, ModelProto):
            raise ModelError(f"an ONNX model is a path, a ModelProto or a ModelWrapper, not {type(source).__name__}")
        return _complete(model, "the ModelProto"), None
    path = Path(os.path.expanduser(source))
    if not os.path.isfile(path):
        raise FileError(f"there is no file '{source}'")
    try:
        if path.stat().st_size >= MAX_BYTES:
            raise ModelError(f"{path} is not an ONNX model: those stay under 2 GiB, with external data beside them")
        return _complete(ModelProto.FromString(path.read_bytes()), str(path)), path
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror}") from error
    except DecodeError as error:
        raise ModelError(f"{path} is not an ONNX model, or is truncated or damaged") from error


def _complete(model: ModelProto, name: str) -> ModelProto:
    """A file that was cut between two fields still parses."""
    if not (model.graph.output and model.opset_import):
        raise ModelError(f"{name} is not an ONNX model, or is truncated: it lacks a graph with outputs, or an opset")
    if model.graph.sparse_initializer:
        raise ModelError(f"{name} has sparse initializers; save them as dense ones")
    return model


def numpy_type(element_type: int) -> np.dtype[Any]:
    """Every ordinary float becomes float32. Integers keep their type, since it gives a quantizer's range."""
    if element_type in _FLOATS:
        return np.dtype(np.float32)
    name = TensorProto.DataType.Name(element_type) if element_type in TensorProto.DataType.values() else element_type
    if name != "BOOL" and "INT" not in str(name):
        raise ModelError(f"the element type {name} is not supported")
    dtype: np.dtype[Any] = onnx.helper.tensor_dtype_to_np_dtype(element_type)
    return dtype


def read_tensor(tensor: TensorProto, model_path: Path | None) -> Array:
    try:
        dtype = numpy_type(tensor.data_type)
        if tensor.data_location == TensorProto.EXTERNAL:
            data = _external_bytes(tensor, model_path)
            tensor = TensorProto(name=tensor.name, dims=tensor.dims, data_type=tensor.data_type, raw_data=data)
        # At most four elements share a byte.
        if min(tensor.dims, default=0) < 0 or math.prod(tensor.dims) > 4 * tensor.ByteSize():
            raise ModelError(f"it claims the shape {tuple(tensor.dims)}, but holds too little data for that")
        return np.array(numpy_helper.to_array(tensor), dtype)
    except (ModelError, ValueError, TypeError, OSError) as error:
        raise ModelError(f"cannot read the ONNX tensor {tensor.name!r}: {first_line(error)}") from error


def _external_bytes(tensor: TensorProto, model_path: Path | None) -> bytes:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    if model_path is None:
        raise ModelError(f"its data is in the file {location!r}; pass the model's path, so that it can be found")
    file = Path(os.path.realpath(model_path.parent / location))
    # In a download cache, the model and its data are both links into one other folder.
    if not any(file.is_relative_to(folder) for folder in (model_path.parent.resolve(), model_path.resolve().parent)):
        raise ModelError(f"its external data {location!r} lies outside the model's folder")
    if not file.is_file():
        raise ModelError(f"its external data {location!r} is missing from the model's folder")
    size, offset = file.stat().st_size, int(entries.get("offset", 0))
    length = int(entries.get("length", size - offset))
    if min(offset, length) < 0 or offset + length > size:
        raise ModelError(f"its external data {location!r} is truncated: it has {size:,} bytes of {offset + length:,}")
    with open(file, "rb") as stream:
        stream.seek(offset)
        return stream.read(length)


def path_of(node: NodeProto) -> str:
    """The path of the torch module that a node was exported from, where that shows, and else the node's name."""
    for entry in node.metadata_props:
        if entry.key == _SCOPES_KEY and len(scopes := re.findall(r"'([^']*)'", entry.value)) > 1:
            return dotted(str(scopes[-2]))
    name = _ADDED_BY_QUANTIZING.sub("", node.name or next(iter(node.output), ""))
    if not name.startswith("/"):
        return dotted(name)
    # torch's tracer writes layer1.0.conv1 as /layer1/layer1.0/conv1/Conv.
    parts: list[str] = []
    for scope in name.split("/")[1:-1]:
        if parts and scope.startswith(f"{parts[-1]}."):
            parts.pop()
        parts.append(scope)
    return dotted(".".join(parts))


def without_functions(model: ModelProto) -> ModelProto:
    if _node_count(model) > MAX_NODES:
        raise ModelError(f"with its functions written out, the ONNX model passes the limit of {MAX_NODES:,} nodes")
    try:
        return inliner.inline_local_functions(model) if model.functions else model
    except Exception as error:
        raise ModelError(f"cannot expand the ONNX model's own functions: {first_line(error)}") from error


def _node_count(model: ModelProto) -> int:
    bodies = {(one.domain, one.name, one.overload): one.node for one in model.functions}
    known: dict[tuple[str, str, str], int] = {}

    def count(nodes: Iterable[NodeProto], depth: int) -> int:
        if depth > MAX_DEPTH:
            raise ModelError(f"the ONNX model's functions call themselves, or nest more than {MAX_DEPTH} deep")
        total = 0
        for node in nodes:
            if (key := (node.domain, node.op_type, node.overload)) in bodies and key not in known:
                known[key] = count(bodies[key], depth + 1)
            total += known.get(key, 1)
        return total

    return count(model.graph.node, 0)
