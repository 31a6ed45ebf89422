"""Point cloud datasets: ScanNet, S3DIS, Synthia 4D, any PLY, LAS, NumPy or text file, and synthetic rooms."""
