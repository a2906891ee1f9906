#!/bin/bash
# One run for each input, queued on a node's GPUs:  sbatch task-farm.sbatch ./solve *.in
#SBATCH --job-name=task-farm
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --cpus-per-task=4
#SBATCH --gpus-per-node=4
#SBATCH --time=00:10:00
: "${2:?give the program to run, then its inputs}"
program=$1
shift

# Each task waits for a GPU of its own. xargs keeps the number of waiting processes small, goes on
# after a task that fails, and then fails the job.
printf '%s\0' "$@" | xargs -0 -n 1 -P $((2 * SLURM_GPUS_ON_NODE)) \
    hpcdev run --reserve --on-busy wait --wait-timeout 24h -- "$program"
