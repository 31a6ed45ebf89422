"""The cases of `commands.py` and `startup.py`.

A task's module defines `iterate_cases`, and `iterate_startup_inputs`, which yields each model's name and weights with
a small input.
"""
