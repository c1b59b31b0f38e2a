"""What an array offers kernels, how long its mapping lives, and how a program ends."""

import importlib
import pickle
import signal
import tempfile

import dragon_gpu
import ml_dtypes
import numpy as np
import pytest
from cuda.core.utils import StridedMemoryView
from kernels import BUDGET, address_of, increment, random_bytes, stream

PAGE = BUDGET // 32


@pytest.fixture
def large(path):
    return dragon_gpu.memmap(path, mode="w+", shape=4 * BUDGET, page_size=PAGE)


def is_mapped(path):
    try:
        dragon_gpu.memmap(path, mode="c")
    except OSError as error:
        assert "overlaps" in str(error)
        return True
    return False


def test_the_cpu_and_a_kernel_take_turns_on_a_paged_file(path):
    expected = random_bytes(4 * BUDGET)
    expected.tofile(path)
    before = dragon_gpu.stats()
    with dragon_gpu.memmap(path) as array:
        memoryview(array)[1021] = expected[1021] = 200
        increment(array, 1021)
        stream().sync()
        assert array[1021] == 201
    expected[::1021] += 1
    assert np.array_equal(np.fromfile(path, np.uint8), expected)
    after = dragon_gpu.stats()
    assert after.launches_guarded == before.launches_guarded + 1
    assert after.evictions > before.evictions


def test_private_stores_stay_out_of_the_file(path):
    path.write_bytes(b"abc")
    with dragon_gpu.memmap(path, mode="c") as array:
        increment(array)
    assert (array.tobytes(), path.read_bytes()) == (b"bcd", b"abc")


@pytest.mark.parametrize("dtype", [np.float32, np.complex64, np.bool_, ml_dtypes.bfloat16])
def test_a_consumer_of_dlpack_sees_the_gpus_array(path, dtype):
    array = dragon_gpu.memmap(path, dtype, "w+", shape=(6, 8))[1:, ::2]
    seen = StridedMemoryView.from_dlpack(array, stream_ptr=-1)
    assert (seen.ptr, seen.shape, seen.strides) == (array.ctypes.data, (5, 4), (8, 2))
    assert (seen.dtype, seen.device_id, seen.is_device_accessible) == (dtype, 0, True)
    assert not seen.readonly


def test_every_interface_tells_of_the_same_read_only_memory(path):
    np.arange(12, dtype=np.int16).tofile(path)
    array = dragon_gpu.memmap(path, np.int16, "r", shape=(3, 4)).T
    stream()
    for how in (StridedMemoryView.from_dlpack, StridedMemoryView.from_cuda_array_interface):
        seen = how(array, stream_ptr=-1)
        assert (seen.ptr, seen.strides, seen.readonly) == (array.ctypes.data, (1, 4), True)
    assert memoryview(array).readonly and memoryview(array)[1, 2] == 9
    assert np.from_dlpack(array, device="cpu").ctypes.data == array.ctypes.data
    assert address_of(array[:0]) == 0
    with pytest.raises(BufferError):
        array.__dlpack__(max_version=(1, 0), copy=True)


def test_copies_and_results_are_ordinary_memory(path):
    array = dragon_gpu.memmap(path, mode="w+", shape=(4, 4))
    array += 1
    assert type(array + 1) is type(array[[0, 1]]) is np.ndarray
    assert type(array.sum()) is np.uint64
    copy = array.copy()
    assert not hasattr(copy, "__cuda_array_interface__")
    assert np.from_dlpack(copy).sum() == pickle.loads(pickle.dumps(copy)).sum() == 16
    with pytest.raises(ValueError, match="ordinary memory"):
        copy.flush()
    del array
    assert not is_mapped(path)


@pytest.mark.parametrize(
    "hold",
    [lambda a: a[2:].T, np.asarray, memoryview, lambda a: a.__dlpack__()],
    ids=["view", "ndarray", "buffer", "capsule"],
)
def test_a_mapping_lasts_as_long_as_anything_views_it(path, hold):
    with dragon_gpu.memmap(path, mode="w+", shape=4) as array:
        holder = hold(array)
    array[3] = 9
    del array
    assert is_mapped(path)
    del holder
    assert not is_mapped(path)
    assert path.read_bytes() == b"\0\0\0\x09"


def test_later_arrays_view_a_mapping_that_writes(path):
    first = dragon_gpu.open_memmap(path, "w+", np.int32, 5)
    second = dragon_gpu.load(path)
    first[4] = 3
    assert second[4] == 3 and not second.flags.writeable
    with pytest.raises(OSError, match="overlaps"):
        dragon_gpu.memmap(path, mode="w+", shape=1)
    assert first.tolist() == [0, 0, 0, 0, 3]


def test_pins_prefetches_and_advice_move_pages(large):
    large[: 2 * PAGE].pin()
    large[4 * PAGE : 5 * PAGE].prefetch()
    assert large[PAGE : 6 * PAGE].query() == [
        (0, PAGE, "pinned"),
        (PAGE, 2 * PAGE, "storage"),
        (3 * PAGE, PAGE, "gpu"),
        (4 * PAGE, PAGE, "storage"),
    ]
    large.unpin()
    large.advise("done")
    assert large.query() == [(0, large.size, "storage")]
    assert large[:0].query() == []
    with pytest.raises(MemoryError, match="cannot pin"):
        large.pin()
    with pytest.raises(ValueError, match="'soon' is not one of"):
        large.advise("soon")


def test_a_block_that_ends_leaves_anothers_pins(large):
    with large[: PAGE + 1].pinned():
        with large[PAGE + 1 : 3 * PAGE].pinned():
            assert large.query()[0] == (0, 3 * PAGE, "pinned")
        assert large.query()[0] == (0, 2 * PAGE, "pinned")
    assert all(stretch.location != "pinned" for stretch in large.query())


def test_a_gather_is_numpys_indexing_with_what_the_cpu_wrote(path, large):
    table = large.view(np.int32).reshape(-1, 2, 4)
    table[[0, 7, -1]] = np.arange(24).reshape(3, 2, 4)
    indices = np.array([[7, 9, -1], [0, 7, 1]], np.int16).T
    out = dragon_gpu.memmap(path.with_name("out"), np.int32, "w+", shape=(3, 2, 2, 4))
    out[...] = -1
    table.gather(indices, out)
    assert np.array_equal(out, table[indices]) and out.max() == 23
    for array, index, to, kind, words in [
        (table[:8], indices, out, IndexError, "index 9 is out of bounds for 8"),
        (table[:8], indices.clip(max=0) * 9, out, IndexError, "index -9"),
        (table, indices > 0, out, IndexError, "integers"),
        (table[::2], indices, out, ValueError, "must have rows"),
        (table, indices.T, out, ValueError, "out must be"),
        (table, indices, out[::-1], ValueError, "out must be"),
    ]:
        with pytest.raises(kind, match=words):
            array.gather(index, to)


@pytest.mark.skipif(dragon_gpu.is_direct(), reason="the program is not served")
@pytest.mark.parametrize(("module", "library"), [("cupy", "CuPy"), ("torch", "PyTorch")])
def test_a_served_program_is_told_what_cannot_run(module, library):
    with pytest.raises(ImportError, match=f"{library} cannot run in a served .* --direct"):
        importlib.import_module(f"dragon_gpu.{module}")


def test_a_query_gives_any_number_of_stretches(path):
    array = dragon_gpu.memmap(path, mode="w+", shape=(BUDGET // 1024, 4096), page_size=4096)
    for row in array[:80:2]:
        row.prefetch()
    assert [stretch.location for stretch in array.query()] == ["gpu", "storage"] * 40


def test_a_view_pickles_by_reopening_its_file(path, run_python):
    array = dragon_gpu.open_memmap(path, "w+", np.int32, (300, 40))
    array.flat = range(array.size)
    expected = np.array(array[250:3:-7, 5:].T)
    pickled = pickle.dumps(array[250:3:-7, 5:].T)
    assert len(pickled) < 500
    assert np.shares_memory(pickle.loads(pickled), array)
    del array
    script = "import pickle, sys; view = pickle.load(sys.stdin.buffer); view *= -1"
    assert run_python(script, input=pickled).returncode == 0
    assert np.array_equal(np.load(path)[250:3:-7, 5:].T, -expected)


def test_tensors_pickle_and_a_file_without_a_name_does_not(path):
    tensors = dragon_gpu.create_safetensors(path, {"a": (2, "f4")})
    tensors["a"][1] = 2
    assert pickle.loads(pickle.dumps(tensors))["a"].tolist() == [0, 2]
    with tempfile.TemporaryFile(dir=path.parent) as file, pytest.raises(pickle.PicklingError):
        pickle.dumps(dragon_gpu.memmap(file, mode="w+", shape=1))


def test_ctrl_c_ends_a_wait_for_a_kernel_that_never_ends(path, run_python):
    script = """if True:
        import os, signal, sys, threading, time
        import dragon_gpu, kernels
        from dragon_gpu._waiting import is_stuck

        def interrupt():
            while not is_stuck():
                time.sleep(0.01)
            os.kill(os.getpid(), signal.SIGINT)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        with dragon_gpu.memmap(sys.argv[1], mode="w+", shape=9) as array:
            kernels.increment(array, ending=kernels.SPIN)
            threading.Thread(target=interrupt).start()
            array.flush()
    """
    ended = run_python(script, path)
    assert ended.returncode == -signal.SIGINT, ended.stderr
    assert b"array.flush()" in ended.stderr or b"in flush" in ended.stderr


def test_a_forked_child_reads_by_index_or_is_told_why_not(path, run_python):
    script = """if True:
        import os, sys
        import dragon_gpu, numpy as np, pytest

        os.chdir(sys.argv[1])
        for name in "read", "written", "copied", "replaced":
            np.arange(4000, dtype=np.int32).tofile(name)
        read = dragon_gpu.memmap("read", np.int32, "r", offset=8, shape=(3, 1000))[::-1, 1:]
        expected = np.array(read)
        written = dragon_gpu.memmap("written", mode="r+")
        copied = dragon_gpu.memmap("copied", mode="c")
        replaced = dragon_gpu.memmap("replaced", mode="r")
        os.rename("copied", "replaced")
        os.chdir("/")
        if os.fork() == 0:
            assert type(read[1]) is np.ndarray and read[2, 0] == 3
            assert np.array_equal(read[:], expected) and np.array_equal(list(read.T), expected.T)
            pytest.raises(ValueError, read.__setitem__, 0, 1).match("read-only")
            pytest.raises(OSError, replaced.__getitem__, 0).match("another file has its name")
            for array in written, copied:
                pytest.raises(RuntimeError, array.__getitem__, 0).match("spawn")
                pytest.raises(RuntimeError, array.__setitem__, 0, 1).match("spawn")
            sys.exit()
        print(os.wait()[1])
    """
    ended = run_python(script, path.parent)
    assert (ended.returncode, ended.stdout) == (0, b"0\n"), ended.stderr


def test_neither_a_forked_child_nor_ctrl_c_loses_what_the_cpu_wrote(path, run_python):
    script = """if True:
        import os, sys
        import dragon_gpu

        array = dragon_gpu.memmap(sys.argv[1], mode="w+", shape=2)
        array[0] = 1
        if os.fork() == 0:
            del array
            sys.exit()
        print(os.wait()[1])
        array[1] = 2
        raise KeyboardInterrupt
    """
    ended = run_python(script, path)
    assert (ended.returncode, ended.stdout) == (-signal.SIGINT, b"0\n"), ended.stderr
    assert b"forked child" not in ended.stderr
    assert path.read_bytes() == b"\1\2"
