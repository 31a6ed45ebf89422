"""What `segwright evaluate --out` writes, and `segwright compare`, which reads it without PyTorch."""
