"""Semantic MapNet's predictor, evaluation, data preparation and export."""
