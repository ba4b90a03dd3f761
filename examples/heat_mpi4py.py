"""heat.py on plain mpi4py. The last digits of its residual can depend on the number of ranks."""

import numpy as np
from mpi4py import MPI

N, STEPS = 50, 40


def block(cart, rank):
    places = zip(cart.Get_coords(rank), cart.dims, strict=True)
    return tuple(slice(N * at // parts, N * (at + 1) // parts) for at, parts in places)


def solve(comm):
    """The last step's residual, and on the first rank the whole field."""
    cart = comm.Create_cart(MPI.Compute_dims(comm.size, 2))
    field = np.random.default_rng(0).random((N, N))
    u = np.pad(field[block(cart, cart.rank)], 1)
    for _ in range(STEPS):
        for axis, rows in enumerate((u, u.T)):
            before, after = cart.Shift(axis, 1)
            # MPI takes no strided array.
            first, last = rows[0].copy(), rows[-1].copy()
            cart.Sendrecv(rows[1].copy(), before, recvbuf=last, source=after)
            cart.Sendrecv(rows[-2].copy(), after, recvbuf=first, source=before)
            rows[0], rows[-1] = first, last
        change = 0.2 * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1])
        u[1:-1, 1:-1] += change
        residual = cart.allreduce(float((change**2).sum())) ** 0.5
    for rank, part in enumerate(cart.gather(u[1:-1, 1:-1]) or ()):
        field[block(cart, rank)] = part
    return residual, field


if __name__ == "__main__":
    residual, field = solve(MPI.COMM_WORLD)
    if MPI.COMM_WORLD.rank == 0:
        print(f"residual {residual!r}, heat {float(field.sum())!r}")
