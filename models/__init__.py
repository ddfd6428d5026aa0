"""Ready models, readers of models and data, and evaluation tasks."""

if __name__ != "hwsim.models":
    # A second copy of the package would have its own registry and would spoil numba's cache.
    raise ImportError("import this package as hwsim.models")
