import numpy as np

from refcomm.buffers import scratch

FLOAT = np.dtype(np.float32)


def test_memory_is_reused_only_once_no_view_of_it_is_left():
    first = scratch.empty(100_000, FLOAT)
    address, view = first.ctypes.data, first[5:].view(np.uint8).reshape(-1, 4)
    del first
    others = [scratch.empty(100_000, FLOAT) for _ in range(8)]
    assert len({address, *(other.ctypes.data for other in others)}) == 9
    del view, others
    assert scratch.empty(50_000, FLOAT).ctypes.data == address
