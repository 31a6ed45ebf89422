# Eight GPUs of one machine. Add --num_processes for another number.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_processes: 8
main_process_port: 0  # any free one
mixed_precision: bf16  # --mixed_precision fp16 for a V100 or a T4; no for float32
