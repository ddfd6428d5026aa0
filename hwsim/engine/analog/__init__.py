"""An analog in-memory array: its cells, columns and ADCs."""
