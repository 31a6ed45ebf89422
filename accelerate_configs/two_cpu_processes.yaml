# Two processes that share the CPU cores. MULTI_CPU would start only one, unless MPI is installed.
# On a machine that has GPUs, set ACCELERATE_USE_CPU=true as well.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_processes: 2
main_process_port: 0  # any free one
mixed_precision: "no"
