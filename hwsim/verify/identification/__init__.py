"""Finding the datapath that explains a chip's outputs."""

from hwsim.verify.identification.evidence import Evidence
from hwsim.verify.identification.found import Identification, explain
from hwsim.verify.identification.operands import identify

__all__ = ["Evidence", "Identification", "explain", "identify"]
