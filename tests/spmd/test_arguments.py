"""A bad argument is refused with its name, before anything is sent or numbered."""

import numpy as np
import pytest
from mpi4py import MPI

import refcomm as dist
from refcomm.runtime.world import current

X = np.zeros(4, np.float32)
OPS = dist.ReduceOp

# Each is given the world's size and this rank.
CASES = [
    (TypeError, "tensor: expected an array.*got list", lambda n, r: dist.all_reduce([1, 2])),
    (TypeError, "tensor: .*NumPy scalar", lambda n, r: dist.all_reduce(np.float32(1))),
    (TypeError, "tensor: .*dtype object", lambda n, r: dist.broadcast(np.array([None]), 0)),
    (TypeError, "tensor: .*masked", lambda n, r: dist.all_reduce(np.ma.array(X))),
    (ValueError, "tensor: .*read-only", lambda n, r: dist.all_reduce(np.broadcast_to(X, (2, 4)))),
    (ValueError, "tensor: .*share memory", lambda n, r: dist.all_reduce(np.ndarray((3,), "f4", X, 0, (0,)))),
    (TypeError, "op: .*got 'sum'", lambda n, r: dist.all_reduce(X, "sum")),
    (TypeError, r"op: .*got \[\]", lambda n, r: dist.all_reduce(X, [])),
    (ValueError, "AVG is not defined for int32", lambda n, r: dist.all_reduce(X.view("i4"), OPS.AVG)),
    (ValueError, "BOR is not defined for float32", lambda n, r: dist.all_reduce(X, OPS.BOR)),
    (ValueError, "MAX is not defined for complex64", lambda n, r: dist.all_reduce(X.view("c8"), OPS.MAX)),
    (TypeError, "SUM: .*got .S4", lambda n, r: dist.all_reduce(X.view("S4"))),
    (TypeError, "label: .*got 3", lambda n, r: dist.all_reduce(X, label=3)),
    (TypeError, "group: .*got 'world'", lambda n, r: dist.all_reduce(X, group="world")),
    (ValueError, "src: .*got neither", lambda n, r: dist.broadcast(X)),
    (ValueError, "src: .*got both", lambda n, r: dist.broadcast(X, 0, group_src=0)),
    (ValueError, "src: .*got -1", lambda n, r: dist.broadcast(X, -1)),
    (TypeError, "src: .*got 0.0", lambda n, r: dist.broadcast(X, 0.0)),
    (ValueError, "group_dst: .*got 99", lambda n, r: dist.reduce(X, group_dst=99)),
    (ValueError, "tensor_list: expected . arrays", lambda n, r: dist.all_gather([X.copy()] * (n + 1), X)),
    (TypeError, "tensor_list: expected a list", lambda n, r: dist.all_gather(X, X)),
    (ValueError, r"tensor_list\[.\]: expected shape \[4\]", lambda n, r: dist.all_gather([X[:3].copy()] * n, X)),
    (ValueError, "output_tensor: expected dtype float32", lambda n, r: dist.all_gather_single(np.zeros(4 * n), X)),
    (ValueError, "input: expected .* elements", lambda n, r: dist.reduce_scatter_single(X, np.zeros(3, "f4"))),
    (ValueError, "gather_list: expected", lambda n, r: dist.gather(X, [X] * n if r else None)),
    (ValueError, "input_split_sizes: .*got", lambda n, r: dist.all_to_all_single(X.copy(), X, [4] * n, [5] * n)),
    (ValueError, "tensors: .*got none", lambda n, r: dist.all_reduce_coalesced([])),
    (ValueError, "dst: expected another rank", lambda n, r: dist.send(X, r)),
    (ValueError, "tag: .*got -1", lambda n, r: dist.P2POp(dist.isend, X, r, tag=-1)),
    (ValueError, "op: expected refcomm.isend", lambda n, r: dist.P2POp(dist.send, X, r)),
    (ValueError, "p2p_op_list", lambda n, r: dist.batch_isend_irecv([X])),
    (TypeError, "got float; .*all_reduce_value", lambda n, r: dist.all_reduce(1.5)),
    (TypeError, "scalar; .*all_reduce_value", lambda n, r: dist.all_reduce(X.sum())),
    (TypeError, "op: .*MPI.PROD; use refcomm.ReduceOp.PRODUCT", lambda n, r: dist.all_reduce(X, MPI.PROD)),
    (TypeError, "op: .*MPI.SUM; use refcomm.ReduceOp.SUM", lambda n, r: dist.all_reduce_value(1, MPI.SUM)),
    (TypeError, "op: .*MPI.LOR; use refcomm.ReduceOp.BOR", lambda n, r: dist.scan(X, MPI.LOR)),
    (TypeError, "op: .*all_gather the values", lambda n, r: dist.all_reduce(X, MPI.MAXLOC)),
    (TypeError, "op: .*group_from_comm", lambda n, r: dist.all_reduce(X, MPI.COMM_WORLD)),
    (TypeError, "group: .*group_from_comm", lambda n, r: dist.exact_sum(X, MPI.COMM_WORLD)),
    (TypeError, "ranks: .*group_from_comm", lambda n, r: dist.new_group(MPI.COMM_WORLD)),
    (TypeError, "comm: .*got ProcessGroup", lambda n, r: dist.group_from_comm(dist.group.WORLD)),
    (TypeError, "value: .*got ndarray; .*all_reduce", lambda n, r: dist.all_reduce_value(X)),
    (ValueError, "value: .*64 bits", lambda n, r: dist.all_reduce_value(2**63)),
    (TypeError, "array: .*got int32", lambda n, r: dist.exact_sum(X.view("i4"))),
    (ValueError, "AVG has no identity", lambda n, r: dist.scan(X, OPS.AVG, exclusive=True)),
    (ValueError, "src: .*got NO_PEER", lambda n, r: dist.broadcast(X, dist.NO_PEER)),
    (ValueError, "dst: .*refcomm.NO_PEER", lambda n, r: dist.sendrecv(X, MPI.PROC_NULL, X, dist.NO_PEER)),
    (ValueError, "src: .*got -1", lambda n, r: dist.recv(X, -1)),
    (ValueError, "dst and src: .*only dst", lambda n, r: dist.sendrecv(X, r, X, dist.NO_PEER)),
    (TypeError, "recv_tensor: .*got list", lambda n, r: dist.sendrecv(X, r, [0], r)),
    (ValueError, r"gather_list\[.\]: expected shape \[4\]", lambda n, r: dist.gather(X, [X[:3]] * n, r)),
    (ValueError, "ranks: expected each rank once", lambda n, r: dist.new_group([0, 0])),
    (ValueError, "ranks: .*got 99", lambda n, r: dist.new_group([99])),
    (ValueError, "backend: .*got 'nccl'", lambda n, r: dist.new_group(backend="nccl")),
    (ValueError, "group_size: .*got 7", lambda n, r: dist.new_subgroups(7)),
    (ValueError, "timeout: .*got -1", lambda n, r: dist.monitored_barrier(timeout=-1)),
    (TypeError, "timeout: .*got '3'", lambda n, r: dist.barrier(timeout="3")),
    (TypeError, "obj: .*pickled", lambda n, r: dist.all_gather_object([None] * n, lambda: 1)),
    (ValueError, "object_list: .*got 0", lambda n, r: dist.all_gather_object([], 1)),
    (ValueError, "already been called", lambda n, r: dist.init_process_group()),
]


@pytest.mark.parametrize(("kind", "text", "call"), CASES, ids=[case[1] for case in CASES])
def test_refused(kind, text, call, rank, size):
    before = current.runtime.tracker.calls
    for _ in range(3):
        with pytest.raises(kind, match=text):
            call(size, rank)
    assert current.runtime.tracker.calls == before
