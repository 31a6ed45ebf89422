"""Conversion of the authors' YAML files to settings, and of their weights to a run's."""
