"""Sparse-voxel U-Nets in 3D and 4D (Choy et al., 4D Spatio-Temporal ConvNets, CVPR 2019)."""
