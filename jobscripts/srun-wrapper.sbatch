#!/bin/bash
# Any program, one rank for each GPU:  sbatch srun-wrapper.sbatch ./program [ARGUMENT ...]
#SBATCH --job-name=srun-wrapper
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --time=00:10:00
: "${1:?give the program to run}"

# GPUs are asked for by node: --gpus-per-task would hide a rank's peers from CUDA-aware MPI.
# `--visibility first` keeps them in sight, and makes the rank's own GPU device 0.
# Settings come from the file that HPCDEV_CONFIG names, if any.
srun --kill-on-bad-exit=1 hpcdev run --visibility first -- "$@"
