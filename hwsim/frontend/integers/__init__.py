"""Mapping norms, activation functions and softmax to the integer non-linear unit."""
