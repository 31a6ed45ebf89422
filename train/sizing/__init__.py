"""Settings that a new run infers from its data."""
