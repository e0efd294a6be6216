"""Runs a plan's rounds with Lightning: attacks each batch, scores the candidates, and stores the results."""
