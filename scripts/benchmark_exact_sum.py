"""How many times faster `exact_sum` is than `math.fsum`, on a million elements. They take turns, and the best counts.

python scripts/benchmark_exact_sum.py
"""

import math
import time

import numpy as np

import refcomm as dist

COUNT, ROUNDS = 1_000_000, 7


def seconds(function, values):
    began = time.process_time()
    function(values)
    return time.process_time() - began


dist.init_process_group(world_size=1)
random = np.random.default_rng(0)
normal = random.normal(size=COUNT)
cases = {
    "normal": normal,
    "normal, float32": normal.astype(np.float32),
    "squares of normal": normal**2,
    "over 30 powers of ten": normal * 10 ** random.uniform(-15, 15, COUNT),
    "over 600 powers of ten": normal * 10 ** random.uniform(-300, 300, COUNT),
}
print(f"{'values':24}{'exact_sum, ms':>14}{'fsum(array)':>13}{'fsum(list)':>12}{'np.sum':>8}   (time over exact_sum's)")
for name, array in cases.items():
    assert dist.exact_sum(array) == math.fsum(array)
    ways = (dist.exact_sum, array), (math.fsum, array), (math.fsum, array.tolist()), (np.sum, array)
    own, *others = np.min([[seconds(*way) for way in ways] for _ in range(ROUNDS)], axis=0)
    print(f"{name:24}{1e3 * own:14.1f}{others[0] / own:13.1f}{others[1] / own:12.1f}{others[2] / own:8.2f}")
