"""A PETSc program with a bug: only rank 0 calls a collective."""

from petsc4py import PETSc

grid = PETSc.DMDA().create([24, 24], stencil_width=1)
field, with_halo = grid.createGlobalVec(), grid.createLocalVec()
for _ in range(3):
    grid.globalToLocal(field, with_halo)
    field.setRandom()
    if PETSc.COMM_WORLD.rank == 0:
        print(field.norm())
