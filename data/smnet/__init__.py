"""Semantic MapNet's data: RGB-D sequences ("tours"), ground-truth maps, and the training samples cropped from them."""
