"""BEVCar and its two baselines: camera images and radar to logits on a bird's-eye-view (BEV) grid."""
