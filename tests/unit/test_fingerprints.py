from refcomm.analysis.agreement import MODULUS
from refcomm.tracker.entries import Signature


def test_sizes_around_a_middle_one_never_add_up_to_its_fingerprint():
    base = Signature({"op": "all_reduce", "dtype": "float32"})
    prints = [Signature({"shape": [[n]]}, 0, base, (((n,),), (), False)).fingerprint for n in range(30_000)]
    for step in range(1, 33):
        triples = zip(prints, prints[step:], prints[2 * step :], strict=False)
        assert all((low + high - 2 * middle) % MODULUS for low, middle, high in triples)
