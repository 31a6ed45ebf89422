"""`segwright export`: safetensors with metadata, and ONNX."""
