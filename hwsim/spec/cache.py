"""How a language model's keys and values are stored."""

from hwsim.spec.base import Section


class Cache(Section):
    pass
