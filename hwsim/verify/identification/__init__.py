"""Finding the datapath that explains a chip's outputs."""

from hwsim.verify.identification.evidence import Evidence
from hwsim.verify.identification.operands import identify
from hwsim.verify.identification.search import Identification, explain

__all__ = ["Evidence", "Identification", "explain", "identify"]
