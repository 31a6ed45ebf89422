"""BMCNet-plain (Huang, Liang et al., CVPR 2024): recurrent super-resolution on the input grid."""
