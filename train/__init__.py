"""One training script a task."""
