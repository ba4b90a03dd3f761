"""Importing this makes refcomm a backend of torch.distributed, and "mpi://" an init method.

    import refcomm.torch
    torch.distributed.init_process_group("refcomm", init_method="mpi://")

Nothing in this module is public but that effect.
"""

from refcomm.integrations.torch import registration as _registration

__all__: list[str] = []

_registration.register()
