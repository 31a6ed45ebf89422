"""Reader for recordings of a custom sensor rig."""
