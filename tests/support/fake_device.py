"""A stand-in for a GPU. Like CUDA's, its tensors refuse numpy and refuse to mix with the CPU's."""

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

DEVICE = torch.device("lazy")


class Elsewhere(torch.Tensor):
    @staticmethod
    def __new__(cls, held):
        made = cls._make_wrapper_subclass(cls, held.shape, held.stride(), dtype=held.dtype, device=DEVICE)
        made.held = held
        return made

    def __repr__(self):
        return f"Elsewhere({self.held})"

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        tensors = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        if any(x.ndim and not isinstance(x, cls) for x in tensors):
            raise RuntimeError(f"{function} expects all tensors on the same device")
        args, kwargs = pytree.tree_map_only(cls, lambda x: x.held, (args, dict(kwargs or {})))
        if kwargs.pop("device", None) not in (None, DEVICE):
            return function(*args, **kwargs).clone()
        return pytree.tree_map_only(torch.Tensor, cls, function(*args, **kwargs))


class Transfers(TorchDispatchMode):
    """While it is entered, `.to(DEVICE)` works."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if (kwargs or {}).get("device") == DEVICE and not any(isinstance(x, Elsewhere) for x in args):
            return Elsewhere(function(*args, **kwargs | {"device": torch.device("cpu")}))
        return function(*args, **kwargs or {})
