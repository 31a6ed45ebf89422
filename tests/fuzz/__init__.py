"""A seeded, structure-aware fuzzer for segwright's own parsers. `make fuzz` runs it."""
