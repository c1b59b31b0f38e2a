"""The benchmark's peers that are Python libraries. They are asked as workloads/main.cu is.

Each loads a whole file into GPU memory. Only the load is timed, and a kernel then checks it.
"""

import ctypes
import json
import math
import os
import sys
import time
from collections.abc import Callable
from ctypes import byref, c_size_t, c_uint64, c_void_p
from pathlib import Path

Request = dict[str, str]

# What one block of the checksum kernel sums.
BLOCK_BYTES = 65536


class Gpu:
    """The first GPU's primary context, which the libraries use too."""

    def __init__(self) -> None:
        self.driver = ctypes.CDLL("libcuda.so.1")
        context, module, self.kernel = c_void_p(), c_void_p(), c_void_p()
        image = Path(__file__).with_name("checksum.fatbin").read_bytes()
        self.call("cuInit", 0)
        self.call("cuDevicePrimaryCtxRetain", byref(context), 0)
        self.call("cuCtxSetCurrent", context)
        self.call("cuModuleLoadData", byref(module), image)
        self.call("cuModuleGetFunction", byref(self.kernel), module, b"checksum")

    def call(self, name: str, *arguments: object) -> None:
        if status := getattr(self.driver, name)(*arguments):
            raise RuntimeError(f"{name} gave error {status}")

    def zeros(self, size: int) -> c_uint64:
        address = c_uint64()
        self.call("cuMemAlloc_v2", byref(address), c_size_t(size))
        self.call("cuMemsetD8_v2", address, 0, c_size_t(size))
        self.call("cuCtxSynchronize")
        return address

    def checksum(self, address: c_uint64, size: int) -> int:
        total, result = self.zeros(8), c_uint64()
        values = [address, c_size_t(0), c_size_t(size // 8), total]
        pointers = (c_void_p * len(values))(*map(ctypes.addressof, values))
        grid, block = (math.ceil(size / BLOCK_BYTES), 1, 1), (256, 1, 1)
        self.call("cuLaunchKernel", self.kernel, *grid, *block, 0, None, pointers, None)
        self.call("cuMemcpyDtoH_v2", byref(result), total, c_size_t(8))
        self.call("cuMemFree_v2", total)
        return result.value


class Bytes:
    """GPU memory, in the form in which array libraries share it."""

    def __init__(self, address: c_uint64, size: int) -> None:
        self.size = size
        self.__cuda_array_interface__ = {
            "version": 2,
            "shape": (size,),
            "strides": None,
            "typestr": "|u1",
            "data": (address.value, False),
        }


# Makes ready to load a request's file into some memory, and gives the step to time.
Loader = Callable[[Request, Bytes], Callable[[], object]]


def with_kvikio() -> Loader:
    # A warm file is best read from the page cache, which cuFile and direct I/O would bypass.
    os.environ.update(
        KVIKIO_NTHREADS="16", KVIKIO_COMPAT_MODE="ON", KVIKIO_AUTO_DIRECT_IO_READ="OFF"
    )
    import kvikio
    import kvikio.defaults

    if kvikio.defaults.get("num_threads") != 16:
        raise RuntimeError("KvikIO did not take 16 threads")

    def load(request: Request, memory: Bytes) -> None:
        with kvikio.CuFile(request["input"], "r") as file:
            file.pread(memory, memory.size, task_size=int(request["chunk"])).get()

    return lambda request, memory: lambda: load(request, memory)


def with_torch() -> Loader:
    import numpy as np
    import torch

    def prepare(request: Request, memory: Bytes) -> Callable[[], object]:
        tensor = torch.as_tensor(memory, device="cuda")

        def load() -> object:
            # Copy-on-write, as PyTorch wants an array that it could change.
            array = np.memmap(request["input"], np.uint8, "c", shape=(memory.size,))
            tensor.copy_(torch.from_numpy(array))
            return array

        return load

    return prepare


def answer(gpu: Gpu, loader: Loader, request: Request) -> dict[str, object]:
    size = int(request.get("warm-up", request["size"]))
    address = gpu.zeros(size)
    load = loader(request, Bytes(address, size))
    start = time.perf_counter()
    # Unmapping is not timed on either side.
    mapping = load()
    gpu.call("cuCtxSynchronize")
    seconds = time.perf_counter() - start
    del mapping
    result = gpu.checksum(address, size)
    gpu.call("cuMemFree_v2", address)
    return {"part": "", "seconds": seconds, "amount": size, "result": result}


def main() -> None:
    try:
        loader = {"kvikio": with_kvikio, "torch": with_torch}[sys.argv[1]]()
    except ImportError as error:
        for _ in sys.stdin:
            print(json.dumps({"missing": str(error)}), flush=True)
        return
    gpu = Gpu()
    for line in sys.stdin:
        request = dict(word.split("=", 1) for word in line.rstrip("\n").split("\t"))
        print(json.dumps([answer(gpu, loader, request)]), flush=True)


if __name__ == "__main__":
    main()
