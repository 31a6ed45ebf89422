"""What a training script builds before its loop, where that takes more than a few lines."""
