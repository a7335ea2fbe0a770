#!/bin/bash
# JSC JUWELS Booster: 4 A100 and InfiniBand. Build with the same modules. To profile, add --disable-dcgm.
#SBATCH --job-name=tpbench --output=tpbench-%j.out --time=00:10:00
#SBATCH --nodes=1 --ntasks-per-node=4 --exclusive
#SBATCH --partition=booster --gres=gpu:4 --cpus-per-task=12
set -e

module load Stages/2025 GCC/13.3.0 CUDA/12 OpenMPI/5.0.5 MPI-settings/CUDA NCCL/default-CUDA-12
# Otherwise srun at JSC shows each rank one GPU.
export CUDA_VISIBLE_DEVICES=0,1,2,3

[[ -x slurm/launch ]] || : "${TPBENCH_ROOT:?set it to the checkout, or submit from there}"
exec "${TPBENCH_ROOT:-.}/slurm/launch" "$@"
