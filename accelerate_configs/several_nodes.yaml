# Two machines with four GPUs each, and a run folder that both can read.
# Launch once on each, adding --machine_rank (0 or 1) and --main_process_ip (that of machine 0).
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 2
num_processes: 8  # over all machines
main_process_port: 29500
rdzv_backend: static
same_network: true
mixed_precision: bf16  # --mixed_precision fp16 for a V100 or a T4; no for float32
