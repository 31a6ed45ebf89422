"""Prediction, evaluation and export for event super-resolution."""
