"""Image segmentation datasets: ImageNet-S, directories of images and masks, and synthetic shapes."""
