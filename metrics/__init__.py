"""Integer counts that add up exactly over devices, and the scores derived from them."""
