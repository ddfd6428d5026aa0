"""Giving a layer the quantizer that torch.ao's eager flow implies, but leaves out until the model is converted."""

from typing import Any

from torch.fx import Node

from hwsim.errors import ModelError
from hwsim.frontend.naming import module_path
from hwsim.frontend.network import Network
from hwsim.frontend.operators import AVERAGES, CLAMPS, MOVE_NAMES, PRODUCTS, QUANTIZERS, arguments, kind

_MEANS = AVERAGES - {"sum"}
_WITHIN_THE_RANGE = _MEANS | CLAMPS | set(MOVE_NAMES) | {"max_pool2d"}


def inherit_grids(network: Network) -> None:
    """An average between a fake-quantizer and a layer is rounded to its input's grid, as `convert` would have it."""
    for node in list(network.graph.nodes):
        if kind(node) == "dequantize_per_channel":
            raise ModelError(
                f"{module_path(node) or 'the model'} gives an activation a scale for each channel; "
                "only weights may have those"
            )
        if kind(node) in PRODUCTS and node.args[1] in network.codes:
            _requantize_input(network, node)


def _requantize_input(network: Network, layer: Node) -> None:
    x: Any = layer.args[0]
    source, is_averaged = x, False
    while kind(source) in _WITHIN_THE_RANGE:
        source, is_averaged = source.args[0], is_averaged or kind(source) in _MEANS
    quantizer = source.args[0] if kind(source) == "dequantize_per_tensor" else source
    # Only torch.ao's quantizers multiply by the reciprocal.
    if not (is_averaged and kind(quantizer) in QUANTIZERS and arguments(quantizer).get("by_reciprocal")):
        return
    rounded = x
    with network.graph.inserting_before(layer):
        for like in (quantizer, source):
            rounded = network.graph.call_function(like.target, (rounded, *like.args[1:]), like.kwargs)
            rounded.meta = x.meta | {"val": x.meta["val"].to(like.meta["val"].dtype)}
    layer.update_arg(0, rounded)
    network.notes.append(
        f"{module_path(layer) or 'the model'}: its input is an average that no fake-quantizer follows; "
        "it is rounded to the scale before the average, as in the converted model"
    )
