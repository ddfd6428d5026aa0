"""The narrowest width for each layer that keeps a model's accuracy."""

from hwsim.explore.sizing.search import LayerSize, OverBudgetError, Sizing, check_budget, size

__all__ = ["LayerSize", "OverBudgetError", "Sizing", "check_budget", "size"]
