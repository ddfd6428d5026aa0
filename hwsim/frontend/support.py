"""Refusing what a program cannot do, before any time goes into calibration."""

from torch.fx import Node

from hwsim.errors import ModelError
from hwsim.frontend import operators as ops
from hwsim.frontend.naming import module_path
from hwsim.frontend.network import Network


def check_supported(network: Network) -> None:
    known = ops.KNOWN | ops.QUANTIZERS | {"dequantize_per_tensor"}
    for node in network.graph.nodes:
        if node.op == "get_attr":
            raise ModelError("the model has control flow such as torch.cond; compute both sides and use torch.where")
        if node.meta.get("unbacked_bindings"):
            raise ModelError(
                f"{node.target} in {module_path(node) or 'the model'} gives a size or a number that depends on a "
                "tensor's values; replace .item() and boolean indexing with torch.where"
            )
        if ops.kind(node) and ops.kind(node) not in known and "choose_qparams" not in ops.kind(node):
            raise unsupported(node)


def check_codes_are_known(network: Network) -> None:
    """Folding would turn such weights into floats, and they would be quantized a second time."""
    for node in network.graph.nodes:
        is_quantizer = "quantize" in (name := ops.kind(node)) and "fake" not in name
        if is_quantizer and name not in ops.QUANTIZERS | ops.DEQUANTIZERS | {"quantize_per_channel"}:
            raise ModelError(
                f"{node.target} in {module_path(node) or 'the model'} is a quantizer whose codes hwsim does not "
                "import; quantize by tensor or by channel with PT2E, or compile the float model"
            )


def unsupported(node: Node) -> ModelError:
    where = f"{node.target} in {module_path(node) or 'the model'}"
    if ops.is_unmapped_product(node.target):
        return ModelError(
            f"{where} multiplies and accumulates but cannot be mapped to the array; "
            "write it with linear, conv1d, conv2d or matmul"
        )
    if "batch_norm" in str(node.target):
        return ModelError(f"{where} uses the batch's own statistics; give it running ones and export in eval mode")
    return ModelError(f"{where} is not supported; write it with other operations, or move it out of the model")
