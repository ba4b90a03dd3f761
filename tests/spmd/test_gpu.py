"""What only GPU arrays can get wrong. The rest of the suite runs on them too, under TEST_ARRAYS."""

import functools
import gc
import sys
import threading
import time
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import refcomm as dist
from refcomm.buffers import cuda, device, pinned
from refcomm.transports import staging
from tests import jobs
from tests.gpu import simulated
from tests.gpu.arrays import Interface, streams
from tests.spmd import oracle
from tests.spmd.calls import MOVING, REDUCING, Call

pytestmark = pytest.mark.gpu
only_simulated = pytest.mark.applies(oracle.ARRAYS.startswith("simulated"))
only_real = pytest.mark.applies(not oracle.ARRAYS.startswith("simulated"))


@pytest.mark.parametrize("name", MOVING + REDUCING)
def test_each_collective(name, async_op):
    Call(name, "float16" if async_op else "float32", (1000, 3), op="AVG").start(async_op).check()


@pytest.mark.parametrize("name", MOVING + REDUCING)
def test_some_ranks_hold_host_arrays(name, async_op, rank):
    for turn, shape in enumerate([(3, 2), (140_000,)][: 2 - async_op]):
        hold = functools.partial(oracle.Held, library=oracle.ARRAYS if (rank + turn) % 2 else "numpy")
        Call(name, "float64", shape, seed=turn, hold=hold).start(async_op).check()


@pytest.mark.mpi(min_size=2)
@pytest.mark.parametrize("length", [0, 3, 5000])
@pytest.mark.parametrize("libraries", [("numpy", None), (None, "numpy")])
def test_messages_between_host_and_device(libraries, length, rank):
    if rank < 2:
        held = oracle.Held(np.arange(length) * (rank == 0), "strided", libraries[rank])
        dist.recv(held.passed, 0) if rank else dist.send(held.passed, 1)
        oracle.assert_same(held.read(), np.arange(length))


def test_host_and_device_arrays_in_one_call(size):
    with pytest.raises(ValueError, match=r"output_tensor: expected an array on cuda:\d.*got one on cpu"):
        dist.all_gather_single(np.zeros(size), oracle.Held(np.zeros(1)).passed)


def test_the_record_notes_the_device():
    Call("all_reduce", "float32").start().check()
    assert dist.dump_trace()["entries"][-1]["device"].startswith("cuda:")


def test_a_pending_call_keeps_its_array_alive(size):
    total = oracle.Held(np.zeros(100_000))
    share = oracle.Held(np.ones(100_000 * size), library="cuda-interface").passed
    work, alive = dist.reduce_scatter_single(total.passed, share, async_op=True), weakref.ref(share)
    del share
    gc.collect()
    assert work.is_completed() or alive() is not None
    work.wait()
    assert (total.read() == size).all()


def test_a_stream_that_was_set_with_use_stays_current(async_op, size):
    import cupy

    before, own = cupy.cuda.get_current_stream(), cupy.cuda.Stream(non_blocking=True).use()
    try:
        for op, expected in ((dist.ReduceOp.SUM, size), (dist.ReduceOp.AVG, 1)):
            array = cupy.asarray(np.ones(8, np.float16))[::2]
            work = dist.all_reduce(array, op, async_op=async_op)
            assert cupy.cuda.get_current_stream() is own
            assert not work or work.wait()
            assert cupy.cuda.get_current_stream() is own and (array.get() == expected).all()
    finally:
        before.use()


@pytest.mark.parametrize("export", [lambda one: one, lambda one: Interface(one.__cuda_array_interface__, one)])
def test_a_thread_that_has_chosen_no_device_stays_on_the_first(export, async_op):
    import cupy

    array = cupy.asarray(np.ones(200_000))
    cupy.cuda.runtime.deviceSynchronize()
    passed = export(array)

    def reduce():
        work = dist.all_reduce(passed, dist.ReduceOp.AVG, async_op=async_op)
        assert not work or work.wait()
        assert cupy.cuda.runtime.getDevice() == 0
        if array.device.id:
            assert not cupy.cuda.driver.ctxGetCurrent()
        else:
            array[:1] = 1

    with ThreadPoolExecutor(1) as thread:
        thread.submit(reduce).result()
    assert (array.get() == 1).all()


def test_a_call_ends_on_refcomms_thread_while_the_program_sleeps(size):
    import cupy

    array, has_ended = cupy.asarray(np.ones(200_000, np.float32)), threading.Event()
    time.sleep(0.05 * dist.get_rank())
    dist.all_reduce(array, dist.ReduceOp.AVG, async_op=True).get_future().add_done_callback(lambda _: has_ended.set())
    assert has_ended.wait(60) and (array.get() == 1).all()


@pytest.mark.mpi(min_size=2)
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_an_average_has_the_hosts_bits_unless_it_is_a_subnormal_float32(dtype, rank):
    limits = np.finfo(dtype)
    own = np.random.default_rng(rank).uniform(1, 2, 5000).astype(dtype)
    own[:2] = limits.tiny * 4, limits.tiny / 4
    held, results = oracle.Held(own, library=oracle.ARRAYS if rank else "numpy"), [None] * dist.get_world_size()
    dist.all_reduce(held.passed, dist.ReduceOp.AVG)
    dist.all_gather_object(results, held.read())
    on_host, on_gpu = results[:2]
    assert on_host[1] == limits.tiny / 4
    on_host[1] *= dtype != "float32"
    assert on_gpu.tobytes() == on_host.tobytes()


@only_real
def test_a_kernel_that_is_still_running(size):
    import cupy
    import torch

    # A kernel's first use takes longer than the sleep before it.
    for warm in (torch.zeros(1000, device="cuda", dtype=torch.bfloat16), cupy.zeros(1000)):
        warm += 1
        dist.all_reduce(warm)
    with torch.cuda.stream(torch.cuda.Stream()):
        tensor = torch.zeros(1000, device="cuda", dtype=torch.bfloat16)
        torch.cuda._sleep(200_000_000)
        tensor += 1
        dist.all_reduce(tensor)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        arrays = [cupy.zeros(1000), cupy.zeros(1000)]
        for array, passed in zip(arrays, [arrays[0], oracle.Exporter(arrays[1])], strict=True):
            with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
                torch.cuda._sleep(200_000_000)
            array += 1
            dist.all_reduce(passed)
    assert all((array == size).all() for array in [tensor, *arrays])


@only_simulated
def test_ranks_share_the_two_gpus_evenly(size):
    chosen = [None] * size
    dist.all_gather_object(chosen, dist.select_gpu())
    assert chosen[dist.get_rank()] == simulated.getDevice()
    assert sorted(chosen) == sorted(rank % 2 for rank in range(size))


@only_simulated
def test_a_known_stream_spares_the_device_and_the_pool_is_bounded(monkeypatch):
    monkeypatch.setattr(pinned, "POOL_BYTES", 3 << 20)
    monkeypatch.setattr(staging, "pool", pinned.Pool())
    before = simulated.statistics.copy()
    for _ in range(2):
        Call("all_reduce", "float32", (3_000_000,)).start().check()
    used = simulated.statistics - before
    assert used["device synchronizations"] == 0 and used["pinned bytes"] <= 3 << 20
    assert (used["downloads"] == 0) == (oracle.ARRAYS == "simulated-aware" and dist.get_backend() == "mpi")


def pending_ones():
    with streams()[0]:
        return simulated.asarray(np.ones(4))


def through_an_old_interface(array):
    interface = array.__cuda_array_interface__ | {"version": 2}
    del interface["stream"]
    return Interface(interface, array)


def through_dlpack(array):
    def export(stream, max_version):
        simulated.stream_at(stream).wait_event(streams()[0].record())
        # NumPy makes the capsule, around an address that it never reads.
        return simulated._at(array.data.ptr, array.shape, None, array.dtype, array).__dlpack__()

    return types.SimpleNamespace(__dlpack__=export, __dlpack_device__=array.__dlpack_device__)


def through_torch(array):
    """As much of a CUDA tensor as refcomm looks at."""
    facts = {"is_conj": False, "is_neg": False, "data_ptr": array.data.ptr, "element_size": 8, "is_contiguous": True}
    tensor = sys.modules["torch"].Tensor(**{name: lambda fact=fact: fact for name, fact in facts.items()})
    vars(tensor).update(layout="torch.strided", is_quantized=False, is_nested=False, is_cpu=False)
    vars(tensor).update(dtype="torch.float64", shape=(4,), untyped_storage=lambda: array)
    tensor.device = type("Device", (), {"index": array.device.id, "__str__": lambda self: f"cuda:{self.index}"})()
    return tensor


def reduces_rightly(export):
    array = pending_ones()
    dist.all_reduce(export(array))
    return bool((array.memory == dist.get_world_size()).all())


def segments_arrive_rightly():
    held = oracle.Held(np.arange(600_000.0) * (dist.get_rank() == 0), "strided")
    dist.all_reduce(held.passed)
    return bool((held.read() == np.arange(600_000.0)).all())


def chunks_arrive_rightly():
    held = oracle.Held(np.arange(4_500_000.0) * (dist.get_rank() == 0))
    dist.broadcast(held.passed, 0)
    return bool((held.read() == np.arange(4_500_000.0)).all())


# Each wait, what takes its place, a program that needs it, and on which way to the library.
WAITS = {
    "producer": (device, "_producers", lambda _: [], segments_arrive_rightly, "any"),
    "dlpack": (device, "_producers", lambda _: [], lambda: reduces_rightly(through_dlpack), "any"),
    "torch": (device, "_producers", lambda _: [], lambda: reduces_rightly(through_torch), "any"),
    "unknown stream": (
        cuda.Gpu,
        "synchronize",
        lambda _: None,
        lambda: reduces_rightly(through_an_old_interface),
        "any",
    ),
    "results": (device, "_results", lambda _: [], segments_arrive_rightly, "any"),
    "download": (staging, "_downloaded", lambda _: staging._Nothing(), segments_arrive_rightly, "staged"),
    "pinned reuse": (pinned, "_has_drained", lambda _: True, chunks_arrive_rightly, "staged"),
    "packing": (staging, "_packed", lambda _: staging._Nothing(), segments_arrive_rightly, "direct"),
}
OTHER_WAY = "staged" if oracle.ARRAYS == "simulated-aware" and jobs.BACKEND == "mpi" else "direct"


@only_simulated
# The oracle waits for a CuPy array's stream itself.
@pytest.mark.applies(oracle.ARRAYS != "simulated-cupy")
@pytest.mark.mpi(min_size=2)
@pytest.mark.parametrize("wait", [wait for wait, (*_, way) in WAITS.items() if way != OTHER_WAY])
def test_each_wait_is_needed(wait, monkeypatch, size):
    owner, name, nothing, is_right, _ = WAITS[wait]
    stream = types.SimpleNamespace(cuda_stream=streams()[0].ptr)
    torch = types.SimpleNamespace(Tensor=type("Tensor", (types.SimpleNamespace,), {}))
    torch.cuda = types.SimpleNamespace(current_stream=lambda device: stream)
    monkeypatch.setitem(sys.modules, "torch", torch)
    assert is_right()
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, nothing)
        patch.setattr(staging, "pool", pinned.Pool())
        verdicts = [None] * size
        dist.all_gather_object(verdicts, is_right())
        simulated.deviceSynchronize()
    assert not all(verdicts)
