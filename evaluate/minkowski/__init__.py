"""Inference and evaluation of point cloud segmentation."""
