"""Models that return only predictions: inference servers and Python functions."""
