"""Operators and layers that hold the speed and memory tricks, so that the models stay plain."""
