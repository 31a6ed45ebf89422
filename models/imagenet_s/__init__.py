"""Image segmentation with a timm backbone, as in Gao et al., Large-scale Unsupervised Semantic Segmentation."""
