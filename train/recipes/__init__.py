"""Named settings for each task."""
