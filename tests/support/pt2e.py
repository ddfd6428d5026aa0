"""Quantizing with torchao's PT2E flow, and comparing the outcome with hwsim layer by layer."""

import warnings
from operator import attrgetter
from typing import NamedTuple

import numpy as np
import torch
from torchao.quantization.pt2e import move_exported_model_to_eval
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e, prepare_qat_pt2e
from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86
from torchao.testing.pt2e import _xnnpack_quantizer as xnnpack

import hwsim

QUANTIZERS = {
    "x86": lambda **options: x86.X86InductorQuantizer().set_global(
        x86.get_default_x86_inductor_quantization_config(**options)
    ),
    "xnnpack": lambda **options: xnnpack.XNNPACKQuantizer().set_global(
        xnnpack.get_symmetric_quantization_config(**options)
    ),
}
# A bias with 8 bits below the accumulator's unit, added in the output stage.
FINE_BIAS = {"bias.position": "output", "requantize.readout_shift": -8}


def prepared(model, batches, quantizer, free_batch=True, **options):
    shapes = ({0: torch.export.Dim.AUTO},) if free_batch else None
    with warnings.catch_warnings(action="ignore"):
        graph = torch.export.export(model, (batches[0],), dynamic_shapes=shapes).module()
        graph = (prepare_qat_pt2e if options.get("is_qat") else prepare_pt2e)(graph, QUANTIZERS[quantizer](**options))
        with torch.no_grad():
            for batch in batches:
                graph(batch)
    return graph


def quantized(model, batches, quantizer, **options):
    with warnings.catch_warnings(action="ignore"):
        return move_exported_model_to_eval(convert_pt2e(prepared(model, batches, quantizer, **options)))


class Difference(NamedTuple):
    name: str
    outputs: int
    differing: int
    largest: int


def differences(model, sim, x):
    """At each of torch's quantizers, compare codes, and go on from hwsim's: so every layer has equal inputs."""
    tensors = [(name, step.outputs) for name, step in sim.trace(x).items() if isinstance(step.outputs, hwsim.QTensor)]
    found = []

    class Follower(torch.fx.Interpreter):
        def run_node(self, node):
            theirs = super().run_node(node)
            if not str(node.target).startswith("quantized_decomposed.quantize_per_tensor"):
                return theirs
            scale, zero = node.args[1:3]
            position = next(
                i for i, (_, q) in enumerate(tensors) if q.scale == scale and q.stored.size == theirs.numel()
            )
            name, ours = tensors[position]
            codes = (ours.values - ours.zero_point + zero).reshape(theirs.shape)
            distance = np.abs(codes - theirs.numpy())
            found.append(Difference(name, distance.size, np.count_nonzero(distance), distance.max()))
            return torch.from_numpy(codes).to(theirs.dtype)

    with torch.no_grad():
        return found, Follower(model).run(x)


def with_integer_biases(model):
    """torch adds a float bias to its sums. Round each, in place, to what an integer accumulator can add."""
    for node in model.graph.nodes:
        if node.target in (torch.ops.aten.conv2d.default, torch.ops.aten.linear.default) and node.args[2:3] not in [
            (),
            (None,),
        ]:
            input_scale, weight_scale = (source.args[1] for source in node.args[:2])
            if isinstance(weight_scale, torch.fx.Node):
                weight_scale = attrgetter(weight_scale.target)(model).double()
            bias, unit = attrgetter(node.args[2].target)(model), input_scale * weight_scale
            bias.data = (torch.round(bias.data.double() / unit) * unit).float()
    return model
