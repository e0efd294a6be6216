"""Metrics as pure functions of integer counts. NaN denotes a class absent from both ground truth and prediction."""
