"""A torch module that does not import torch until it is used as one. Importing torch takes seconds."""

import sys
from typing import Any

_OWN_CLASS = vars(object)["__class__"]
_module_classes: dict[type, type] = {}


class LazyModule:
    """Calls `forward`. `isinstance` takes it for an nn.Module, and it becomes one when it lacks an attribute."""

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
        return _with_module(type(self)) if "torch" in sys.modules else type(self)


def _with_module(lazy: type) -> type:
    from torch.nn import Module

    if issubclass(lazy, Module):  # Another thread was first.
        return lazy
    if lazy not in _module_classes:
        members = {"__call__": Module.__call__, "__getattr__": Module.__getattr__, "__class__": _OWN_CLASS}
        _module_classes[lazy] = type(lazy.__name__, (lazy, Module), members | {"__module__": lazy.__module__})
    return _module_classes[lazy]
