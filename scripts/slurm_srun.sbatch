#!/bin/bash
#SBATCH --job-name=refcomm
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --cpus-per-task=1
#SBATCH --time=01:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --open-mode=append

# CPUs, with srun. Usage: sbatch slurm_srun.sbatch train.py ARGS
# Two minutes before the time limit, the log says who waits for whom. A failed job's log ends with the verdict.
set -e
trap '' USR1  # until refcomm listens for it

# Load the site's MPI and your Python here. To check them, submit `-m refcomm doctor` as the program.
# module load openmpi; source .venv/bin/activate

# At thousands of ranks, keep records on each node, to be collected after a fault.
# LOCAL_DIR=/tmp

# --mpi must suit the MPI: pmix for Open MPI, pmi2 for MPICH and Intel MPI, cray_shasta for Cray MPICH.
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-$SLURM_CPUS_PER_TASK}
exec python -m refcomm supervise ${LOCAL_DIR:+--local-dir "$LOCAL_DIR"} \
    srun --mpi="${SLURM_MPI_TYPE:-pmix}" --kill-on-bad-exit=1 --cpus-per-task="$SLURM_CPUS_PER_TASK" \
    python "${@:-train.py}"
