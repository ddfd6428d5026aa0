"""torch.ao models, eager or FX, converted or still with fake-quantizers."""

from torch import nn

from hwsim.frontend.importers.ao.copying import copied, is_converted
from hwsim.frontend.importers.ao.fake import is_fake_quantizer
from hwsim.frontend.importers.ao.interception import intercepted


def from_torch_ao(model: nn.Module) -> nn.Module:
    """A copy that torch.export can capture, with floats for quantized tensors; any other model as it is."""
    if any(map(is_converted, model.modules())):
        return intercepted(copied(model))
    return copied(model) if any(map(is_fake_quantizer, model.modules())) else model
