"""The non-linear unit: softmax, norms and activation functions in integers."""
