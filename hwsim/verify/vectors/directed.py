"""Directed vectors: what a network seldom does, and a datapath most often gets wrong."""

from hwsim.datapaths import datapath_of
from hwsim.datapaths.analog import AnalogDatapath
from hwsim.datapaths.integer import IntegerDatapath
from hwsim.engine.accelerator import Accelerator
from hwsim.spec import Spec
from hwsim.verify.vectors.characterization import characterization
from hwsim.verify.vectors.integer_cases import IntegerCases
from hwsim.verify.vectors.real_cases import RealCases
from hwsim.verify.vectors.workload import Workload


def directed(chip: Accelerator | Spec, seed: int = 0) -> list[Workload]:
    """Ties, extremes and overflow at each stage, with their results. They depend on the spec and the seed alone.

    For an analog array, they are patterns that reach every ideal sum on every column.
    """
    spec = chip.spec if isinstance(chip, Accelerator) else chip
    if isinstance(datapath := datapath_of(spec), AnalogDatapath):
        return [case.solved() for case in characterization(spec, seed)]
    recipes = (IntegerCases if isinstance(datapath, IntegerDatapath) else RealCases)(spec, seed)
    return [case.solved() for case in recipes.cases() if case is not None]
