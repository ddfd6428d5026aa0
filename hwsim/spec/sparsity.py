"""What the array does with zeros."""

from hwsim.spec.base import Section


class Sparsity(Section):
    pass
