"""2-D heat flow on a process grid. Any number of ranks gets the same bits: mpiexec -n 4 python examples/heat.py"""

import numpy as np
from mpi4py import MPI

import refcomm as dist

N, STEPS = 50, 40


def block(cart, rank):
    places = zip(cart.Get_coords(rank), cart.dims, strict=True)
    return tuple(slice(N * at // parts, N * (at + 1) // parts) for at, parts in places)


def solve(comm):
    """The last step's residual, and on the first rank the whole field."""
    cart = comm.Create_cart(MPI.Compute_dims(comm.size, 2))
    dist.init_process_group(comm=cart)
    field = np.random.default_rng(0).random((N, N))
    u = np.pad(field[block(cart, cart.rank)], 1)
    for _ in range(STEPS):
        for axis, rows in enumerate((u, u.T)):
            before, after = cart.Shift(axis, 1)
            dist.sendrecv(rows[1], before, rows[-1], after)
            dist.sendrecv(rows[-2], after, rows[0], before)
        change = 0.2 * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1])
        u[1:-1, 1:-1] += change
        residual = dist.exact_sum(change**2) ** 0.5
    blocks = [field[block(cart, rank)] for rank in range(cart.size)] if cart.rank == 0 else None
    dist.gather(u[1:-1, 1:-1], blocks)
    return residual, field


if __name__ == "__main__":
    residual, field = solve(MPI.COMM_WORLD)
    if dist.get_rank() == 0:
        print(f"residual {residual!r}, heat {float(field.sum())!r}")
