"""Readers, transforms and demo generators: files in, typed batches out."""
