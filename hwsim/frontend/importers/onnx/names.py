"""Module paths and parameter names, from the names in an ONNX graph."""

import keyword
import re
from collections.abc import Iterable

from onnx import NodeProto

_SCOPES_KEY = "pkg.torch.onnx.name_scopes"
_ADDED_BY_QUANTIZING = re.compile(r"_(quant|(Q|Deq)uantizeLinear)$")


def path_of(node: NodeProto) -> str:
    """The path of the torch module that a node was exported from, where that shows, and else the node's name."""
    for entry in node.metadata_props:
        if entry.key == _SCOPES_KEY and len(scopes := re.findall(r"'([^']*)'", entry.value)) > 1:
            return _dotted(str(scopes[-2]))
    name = _ADDED_BY_QUANTIZING.sub("", node.name or next(iter(node.output), ""))
    if not name.startswith("/"):
        return _dotted(name)
    # torch's tracer writes layer1.0.conv1 as /layer1/layer1.0/conv1/Conv.
    parts: list[str] = []
    for scope in name.split("/")[1:-1]:
        if parts and scope.startswith(f"{parts[-1]}."):
            parts.pop()
        parts.append(scope)
    return _dotted(".".join(parts))


def _dotted(name: str) -> str:
    return ".".join(re.sub(r"[^\w-]", "_", part) for part in re.split(r"[/.]", name) if part)


def identifiers(names: Iterable[str]) -> list[str]:
    """A distinct parameter name for each."""
    chosen: list[str] = []
    for name in names:
        name = re.sub(r"\W", "_", name, flags=re.ASCII)
        name = name if name.isidentifier() else f"input_{name}"
        while keyword.iskeyword(name) or name in ("self", "first_sample", "layers", *chosen):
            name += "_"
        chosen.append(name)
    return chosen
