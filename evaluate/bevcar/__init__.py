"""Inference, scoring and visualization for BEVCar."""
