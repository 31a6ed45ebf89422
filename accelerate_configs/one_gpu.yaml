# The first visible GPU.
compute_environment: LOCAL_MACHINE
distributed_type: "NO"
num_processes: 1
mixed_precision: bf16  # --mixed_precision fp16 for a V100 or a T4; no for float32
