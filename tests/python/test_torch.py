"""Windows, batches and gathers on a file of eight budgets, with no launcher. It needs a GPU."""

import dragon_gpu.torch  # isort: skip
import os
import time
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.torch
import torch
from dragon_gpu.torch import batches, gather, window
from torch.utils.data import DataLoader

BUDGET = int(os.environ["DRAGON_TEST_BUDGET"])
ROWS_IN_BUDGET = BUDGET // 512
MODEL = Path(os.environ["DRAGON_PREFIX"], "model.safetensors")


@pytest.fixture
def expected(path):
    array = np.arange(8 * BUDGET // 4, dtype=np.int32).reshape(-1, 128)
    with open(path, "wb") as file:
        np.save(file, array)
    return array


def test_windows_are_the_mapping_and_their_writes_reach_the_file(path, expected):
    rows = ROWS_IN_BUDGET // 8
    with dragon_gpu.load(path, "r+") as array:
        with window(array[:rows]) as first:
            assert first.is_cuda and first.data_ptr() == array.ctypes.data
            with window(array[rows : 2 * rows]) as neighbour:
                neighbour += first
            first.neg_()
        with window(array[-rows:, ::2]) as last:
            assert last.sum().item() == expected[-rows:, ::2].sum()
        assert all(stretch.location != "pinned" for stretch in array.query())
        with pytest.raises(MemoryError, match="cannot pin"), window(array):
            pass
    expected[rows : 2 * rows] += expected[:rows]
    expected[:rows] *= -1
    assert np.array_equal(np.load(path), expected)


def test_batches_that_are_only_read_write_nothing_and_can_be_kept(path, expected):
    written = dragon_gpu.stats().bytes_written
    with dragon_gpu.load(path, "r+") as array:
        kept = list(batches(array, ROWS_IN_BUDGET // 3))
        whole = [len(batch) for batch in batches(array[:10], 4, drop_last=True)]
    assert np.array_equal(torch.cat(kept).cpu().numpy(), expected)
    assert whole == [4, 4]
    assert dragon_gpu.stats().bytes_written == written


def test_changes_to_batches_reach_the_file_even_after_a_break(path, expected):
    rows = ROWS_IN_BUDGET // 4
    with dragon_gpu.load(path, "r+") as array:
        for number, batch in enumerate(batches(array, rows)):
            batch += number % 2
            expected[number * rows :][:rows] += number % 2
            if number == 9:
                break
    assert np.array_equal(np.load(path), expected)


def test_the_next_batch_is_loaded_while_this_one_is_in_use(path, expected):
    array, rows = dragon_gpu.load(path), ROWS_IN_BUDGET // 32
    for number, batch in zip(range(40), batches(array, rows), strict=False):
        assert batch[0, 0].item() == expected[number * rows, 0]
        following, deadline = array[(number + 1) * rows :][:rows], time.monotonic() + 20
        while following.query() != [(0, following.nbytes, "gpu")]:
            assert time.monotonic() < deadline, number


def test_a_gather_takes_any_index_and_reads_only_its_rows(path, expected):
    table, before = dragon_gpu.load(path), dragon_gpu.stats()
    index = torch.randint(-len(table), len(table), (3, 30_000), device="cuda")
    assert np.array_equal(gather(table, index).cpu().numpy(), expected[index.cpu().numpy()])
    after = dragon_gpu.stats()
    assert (after.faults, after.bytes_read) == (before.faults, before.bytes_read + 90_000 * 512)
    assert gather(table, index[0, :0]).shape == (0, 128)


def test_the_forked_workers_of_a_data_loader_read_rows(path, expected):
    rows = dragon_gpu.load(path)[::1000]
    loader = DataLoader(rows, 64, num_workers=2, multiprocessing_context="fork", timeout=60)
    assert np.array_equal(torch.cat(list(loader)).numpy(), expected[::1000])


def test_safetensors_are_the_reference_loaders(path):
    tensors = {"half": torch.randn(64, 32).bfloat16(), "full": torch.randn(32, 8)}
    safetensors.torch.save_file(tensors, path)
    ours = dragon_gpu.load(path)
    assert ours["half"].dtype == ml_dtypes.bfloat16
    for name, theirs in safetensors.torch.load_file(path, device="cuda").items():
        with window(ours[name]) as tensor:
            assert tensor.dtype == theirs.dtype and torch.equal(tensor, theirs)
        assert torch.equal(gather(ours[name], [5, 1]), theirs[[5, 1]])


@pytest.mark.skipif(not MODEL.exists(), reason="only the GPU kit has the model")
def test_a_published_model_has_the_reference_loaders_tensors():
    ours, theirs = dragon_gpu.load(MODEL), safetensors.torch.load_file(MODEL, device="cuda")
    assert ours.keys() == theirs.keys() and len(theirs) > 50
    for name, expected in theirs.items():
        with window(ours[name]) as tensor:
            assert tensor.dtype == expected.dtype and torch.equal(tensor, expected), name
