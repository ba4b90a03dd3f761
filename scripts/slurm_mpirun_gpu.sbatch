#!/bin/bash
#SBATCH --job-name=refcomm
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=4
#SBATCH --time=01:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --open-mode=append

# One GPU for each rank, with mpirun. Usage: sbatch slurm_mpirun_gpu.sbatch train.py ARGS
# Two minutes before the time limit, the log says who waits for whom. A failed job's log ends with the verdict.
set -e
trap '' USR1  # until refcomm listens for it

# Load the site's MPI and your Python here. To check them, submit `-m refcomm doctor` as the program.
# module load openmpi; source .venv/bin/activate

# At thousands of ranks, keep records on each node, to be collected after a fault.
# LOCAL_DIR=/tmp

# Every rank sees all of its node's GPUs, and takes its own with refcomm.select_gpu().
# Use the mpirun of the MPI that mpi4py loads. It learns the nodes from Slurm.
# Open MPI would bind each rank, with all of its threads, to one core.
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-$SLURM_CPUS_PER_TASK}
exec python -m refcomm supervise ${LOCAL_DIR:+--local-dir "$LOCAL_DIR"} \
    mpirun -n "$SLURM_NTASKS" --bind-to none python "${@:-train.py}"
