"""Finding the datapath that explains a chip's outputs."""

from hwsim.verify.identification.bench import BenchFiles, read_bench
from hwsim.verify.identification.diagnosis import diagnose
from hwsim.verify.identification.evidence import Evidence
from hwsim.verify.identification.operands import identify
from hwsim.verify.identification.search import Identification, explain

__all__ = ["BenchFiles", "Evidence", "Identification", "diagnose", "explain", "identify", "read_bench"]
