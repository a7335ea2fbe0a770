#!/bin/bash
# The suite on nodes with 4 GPUs, one rank a GPU. From the folder that holds ./tpbench:
#
#   sbatch --account=ACCOUNT --partition=PARTITION [--nodes=N] slurm/generic.sbatch [TPBENCH ARGUMENT...]
#
#SBATCH --job-name=tpbench
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --exclusive
#SBATCH --time=00:10:00
#SBATCH --output=tpbench-%j.out
set -euo pipefail

# Load the MPI that tpbench was built with, and CUDA and NCCL, here.
# If that MPI needs a plugin other than the site's default, name it: export SLURM_MPI_TYPE=pmix

# Every rank sees all the GPUs and cores of its node, and tpbench pins it beside one GPU.
# --gpus-per-task would hide the other GPUs, which can cut NCCL off from NVLink.
# --cpus-per-task is given to srun, which does not inherit it from sbatch in Slurm 22.05 and 23.02.
srun --cpus-per-task=$((SLURM_CPUS_ON_NODE / SLURM_NTASKS_PER_NODE)) --cpu-bind=none --gpu-bind=none \
    --kill-on-bad-exit=1 "${TPBENCH_BINARY:-./tpbench}" "$@"
