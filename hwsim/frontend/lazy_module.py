"""A torch module that does not import torch until it is used as one. Importing torch takes seconds."""

import sys
from typing import Any, Self

_OWN_CLASS = vars(object)["__class__"]
_module_classes: dict[type, type] = {}


class LazyModule:
    """An nn.Module if torch has been imported. Otherwise it calls `forward`, and becomes one when it is used as one."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        return object.__new__(_with_module(cls) if sys.modules.get("torch") else cls)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.extra_repr()})"

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # numpy and pickle probe for such names.
            raise AttributeError(f"'{type(self).__name__}' object has no attribute '{name}'")
        from torch.nn import Module

        vars(self).update(vars(Module()) | vars(self))
        _OWN_CLASS.__set__(self, _with_module(type(self)))
        return getattr(self, name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance` asks this when the type does not match. Nobody can name nn.Module before torch is imported."""
        return _with_module(type(self)) if sys.modules.get("torch") else type(self)


def _with_module(lazy: type) -> type:
    from torch.nn import Module

    if issubclass(lazy, Module):
        return lazy
    if lazy not in _module_classes:
        # Module's methods replace those of LazyModule, and a subclass's own replace both.
        base = type(Module.__name__, (Module, LazyModule), {"__class__": _OWN_CLASS})
        _module_classes[lazy] = type(lazy.__name__, (lazy, base), {"__module__": lazy.__module__})
    return _module_classes[lazy]
