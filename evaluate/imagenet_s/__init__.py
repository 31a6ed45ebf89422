"""Evaluation and prediction of image segmentation models."""
