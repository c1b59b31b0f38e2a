"""A kernel pages a file of eight budgets. It is a script, so a guest need not load pytest."""

import dragon_gpu  # isort: skip
import numpy as np
from kernels import BUDGET, increment, random_bytes

STEP = 1021

expected = random_bytes(8 * BUDGET)
with dragon_gpu.open_memmap("data.npy", "w+", np.uint8, expected.shape) as array:
    array[:] = expected
    increment(array, STEP)
expected[::STEP] += 1
assert np.array_equal(np.load("data.npy"), expected)
stats = dragon_gpu.stats()
assert stats.launches_guarded == 1 and stats.evictions > 0 and stats.peak_gpu_bytes <= BUDGET
print("paged")
