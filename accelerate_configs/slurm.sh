#!/usr/bin/env bash
# Trains until the run is finished, over as many time limits as that takes. From the checkout:
#
#   sbatch --nodes 2 --gpus-per-node 4 --time 4:00:00 accelerate_configs/slurm.sh \
#       runs/bevcar/bevcar train/bevcar.py bevcar --data /path/to/nuscenes
#
# The first argument is the run folder. The rest is what `accelerate launch` takes, without --out.
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-gpu=8
#SBATCH --mem-per-gpu=32G
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@300
set -u
out=$1
shift
nodes=${SLURM_JOB_NUM_NODES:-1}

# Sum the counts of a Slurm GPU request such as "4", "a100:4" or "a100:3,v100:1".
count_gpus() {
    local entry total=0
    for entry in ${1//,/ }; do total=$((total + ${entry##*:})); done
    echo "$total"
}

precision=bf16
# SLURM_GPUS_ON_NODE is not the request: an exclusive job or partition is allocated all GPUs of the node.
if [[ -n ${SLURM_GPUS_PER_NODE:-} ]]; then
    processes=$((nodes * $(count_gpus "$SLURM_GPUS_PER_NODE")))
elif ((${SLURM_GPUS_ON_NODE:-0} > 0)); then
    # --gres sets no variable, but a job step gets only the requested GPUs. --gpus can be spread unevenly.
    gpu_counts=$(srun --kill-on-bad-exit=1 printenv SLURM_GPUS_ON_NODE | sort -n)
    min_gpu_count=${gpu_counts%%$'\n'*}
    processes=$(count_gpus "${SLURM_GPUS:-$((nodes * min_gpu_count))}")
    if ((processes == 0 || processes % nodes || processes > nodes * min_gpu_count)); then
        echo "error: every node must run the same number of ranks, but the GPU counts of the $nodes nodes are" \
            "[${gpu_counts//$'\n'/, }] for $processes ranks. Submit the job with --gpus-per-node." >&2
        exit 2
    fi
else
    processes=$nodes
    precision=no  # no GPU
fi

mkdir -p "$out"
rm -f "$out/stop" "$out/outcome.json"

# Five minutes before the limit, ask the run to save and stop. A signal would give it only seconds.
trap 'touch "$out/stop"' USR1

options=(--num_machines "$nodes" --num_processes "$processes" --mixed_precision "$precision")
if ((processes > 1)); then
    options+=(
        --config_file accelerate_configs/several_nodes.yaml
        --main_process_ip "$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)"
        --main_process_port $((20000 + SLURM_JOB_ID % 10000))
    )
fi
# shellcheck disable=SC2016  # each node fills in its own number
srun --kill-on-bad-exit=1 bash -c 'exec accelerate launch --machine_rank "$SLURM_NODEID" "$@"' _ \
    "${options[@]}" "$@" --out "$out" &
job=$!
while kill -0 "$job" 2>/dev/null; do wait "$job"; done  # the signal interrupts `wait`
wait "$job"
status=$?

# After a signal (scancel, preemption), Slurm itself decides whether the job comes back.
if grep -qsE '"outcome": "stopped".*"reason": "(the stop file|train.max_minutes)"' "$out/outcome.json"; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
