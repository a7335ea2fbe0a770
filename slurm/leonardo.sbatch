#!/bin/bash
# CINECA Leonardo Booster: 4 A100 and InfiniBand. Above 64 nodes, add --qos=boost_qos_bprod.
#SBATCH --job-name=tpbench --output=tpbench-%j.out --time=00:10:00
#SBATCH --nodes=1 --ntasks-per-node=4 --exclusive
#SBATCH --partition=boost_usr_prod --gres=gpu:4 --cpus-per-task=8
set -e

# Build with the same modules. They must be for CUDA 12: add versions if the defaults are for 11.
module load openmpi cuda nccl
# Room for nsys's working files.
export TMPDIR=/dev/shm

[[ -x slurm/launch ]] || : "${TPBENCH_ROOT:?set it to the checkout, or submit from there}"
exec "${TPBENCH_ROOT:-.}/slurm/launch" "$@"
