"""The array that views a mapping."""

from __future__ import annotations

import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import c_size_t
from typing import Any, Literal, NamedTuple, Self, SupportsIndex

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.typing import ArrayLike, NDArray

from . import _dlpack, _library
from ._consumers import prepare_cupy
from ._mapping import Mapping, Mode, map_range
from ._waiting import is_stuck

Location = Literal["storage", "gpu", "pinned"]
Advice = Literal["normal", "sequential", "random", "done"]

# In the order of their numbers in `dragon.h`.
_LOCATIONS: tuple[Location, ...] = ("storage", "gpu", "pinned")
_ADVICE = ("normal", "sequential", "random", "done")
_TARGETS = ("gpu", "cpu")


class Stretch(NamedTuple):
    """Consecutive bytes that are in one place. `start` counts from the array's lowest byte."""

    start: int
    size: int
    location: Location


class Source(NamedTuple):
    """What an array and its views have in common."""

    mapping: Mapping
    # None if the file has no name.
    filename: str | None
    mode: Mode


class Array(np.ndarray[Any, np.dtype[Any]]):
    """A NumPy array in a mapped file, which kernels can use too.

    Its views are mapped as well. Copies, and the results of arithmetic, are ordinary memory.
    """

    __array_priority__ = -100.0
    _source: Source | None

    def __array_finalize__(self, parent: object) -> None:
        source: Source | None = getattr(parent, "_source", None)
        if source is not None:
            start = self._address - source.mapping.address
            is_view = 0 <= start < source.mapping.size or self.size == 0
            source = source if is_view else None
        self._source = source

    def __array_wrap__(
        self, result: NDArray[Any], context: Any = None, return_scalar: bool = False, /
    ) -> Any:
        if result is self:
            return self
        return result[()] if return_scalar else np.asarray(result)

    def __getitem__(self, key: Any) -> Any:
        if self._is_inherited:
            return self._in_file()[key]
        item = super().__getitem__(key)
        return np.asarray(item) if isinstance(item, Array) and item._source is None else item

    def __setitem__(self, key: Any, value: Any) -> None:
        if self._is_inherited:
            self._in_file()[key] = value
        else:
            super().__setitem__(key, value)

    @property
    def filename(self) -> str | None:
        """The absolute path of its file, if it has one."""
        return self._source.filename if self._source else None

    @property
    def mode(self) -> Mode | None:
        """The mode that its file was opened in, if it has one."""
        return self._source.mode if self._source else None

    @property
    def offset(self) -> int:
        """Where its first element is in the file."""
        mapping = self._mapping
        return mapping.offset + (self._address - mapping.address if self.size else 0)

    def flush(self) -> None:
        """Waits for the GPU, then puts the whole mapping's changes on stable storage."""
        self._mapping.flush()

    def prefetch(self, to: Literal["gpu", "cpu"] = "gpu") -> None:
        """Loads it from its lowest byte on, as far as it fits, and waits for that."""
        self._steer("prefetch", _number_of(to, _TARGETS))

    def advise(self, advice: Advice) -> None:
        """Says how the mapping is to be read ahead, or that these pages are `done` with."""
        self._steer("advise", _number_of(advice, _ADVICE))

    def pin(self) -> None:
        """Waits for the GPU, loads its pages, and keeps them there. Pins do not nest."""
        self._steer("pin")

    def unpin(self) -> None:
        """Undoes every pin of its pages."""
        self._steer("unpin")

    @contextmanager
    def pinned(self) -> Iterator[Self]:
        """Pins it during a `with` block. Such blocks can nest, and share pages."""
        with self._mapping.pinning(self._span):
            yield self

    def gather(self, indices: ArrayLike, out: Any) -> None:
        """Sets `out` to `self[indices]`, and waits for that. No row takes GPU memory on its way.

        `out` has `__cuda_array_interface__`, and no kernel may be using it.
        """
        indices, interface = np.asarray(indices), out.__cuda_array_interface__
        shape, (address, is_read_only) = (*indices.shape, *self.shape[1:]), interface["data"]
        is_plain = interface.get("strides") is None and not is_read_only
        if (tuple(interface["shape"]), interface["typestr"], is_plain) != (
            shape,
            self.dtype.str,
            True,
        ):
            raise ValueError(f"out must be writable and C-contiguous, of {shape} {self.dtype}")
        self._gather(indices, address, out)

    def query(self) -> list[Stretch]:
        """Where its bytes are now, from the lowest to the highest."""
        found, count = (_library.CStretch * 64)(), c_size_t()
        self._steer("query", found, len(found), count)
        while count.value > len(found):
            found = (_library.CStretch * (2 * count.value))()
            self._steer("query", found, len(found), count)
        return [
            Stretch(one.address - found[0].address, one.size, _LOCATIONS[one.location])
            for one in found[: count.value]
        ]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        flush_on_leaving(self._mapping, kind)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if self._source is None:
            raise AttributeError("a copy of a mapped array has no __cuda_array_interface__")
        self._prepare_for_kernels(ValueError)
        data = (self._address if self.size else 0, not self.flags.writeable)
        return {**self.__array_interface__, "data": data, "stream": None, "version": 3}

    def __dlpack_device__(self) -> Any:
        return (_dlpack.CUDA, self._mapping.device) if self._source else (_dlpack.CPU, 0)

    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        if self._source is None or dl_device == (_dlpack.CPU, 0):
            return super().__dlpack__(max_version=max_version, dl_device=dl_device, copy=copy)
        if copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError("a mapped array is exported as it is, to its own GPU or the CPU")
        self._prepare_for_kernels(BufferError)
        # We queue no work, so `stream` has nothing to wait for.
        return _dlpack.export(self, self._mapping.device, max_version)

    def __reduce_ex__(self, protocol: SupportsIndex, /) -> Any:
        if self._source is None or self.size == 0:
            return np.asarray(self).__reduce_ex__(protocol)
        if self.filename is None:
            raise pickle.PicklingError("an array pickles by its file's name, and this has none")
        span, mode = self._span, "r+" if self.mode == "w+" else self.mode
        lead = self._address - span.start
        place = (self.filename, mode, self.offset - lead, len(span))
        return _reopen, (*place, lead, self.shape, self.dtype, self.strides)

    def __reduce__(self) -> Any:
        return self.__reduce_ex__(2)

    @property
    def _address(self) -> int:
        return int(self.__array_interface__["data"][0])

    @property
    def _span(self) -> range:
        return range(*byte_bounds(self)) if self.size else range(0)

    @property
    def _mapping(self) -> Mapping:
        if self._source is None:
            raise ValueError("the array is a copy in ordinary memory, and no view of a mapping")
        return self._source.mapping

    @property
    def _is_inherited(self) -> bool:
        return self._source is not None and self._source.mapping.is_inherited

    def _in_file(self) -> NDArray[Any]:
        """The same elements as a plain array that is only read, for a forked child."""
        mapping = self._mapping
        start = self.offset - mapping.offset
        return np.ndarray(self.shape, self.dtype, mapping.file_bytes, start, self.strides)

    def _steer(self, name: str, *arguments: object) -> None:
        mapping, span = self._mapping, self._span
        if span:
            mapping.call(name, span.start, len(span), *arguments)

    def _gather(self, indices: NDArray[Any], address: int, owner: object) -> None:
        self._check_rows()
        if indices.size == 0:
            return
        if indices.dtype.kind not in "iu":
            raise IndexError(f"indices must be integers, not {indices.dtype}")
        least, most = int(indices.min()), int(indices.max())
        if least < -len(self) or most >= len(self):
            stray = most if most >= len(self) else least
            raise IndexError(f"index {stray} is out of bounds for {len(self)} rows")
        rows = np.ascontiguousarray(indices, np.int64)
        rows = rows % len(self) if least < 0 else rows
        if self.size:
            arguments = (address, self._address, self.nbytes // len(self), rows.ctypes, rows.size)
            self._mapping.call("gather", *arguments, keep=owner)

    def _check_rows(self) -> None:
        if self.ndim == 0 or not self.flags.c_contiguous:
            raise ValueError("the array must have rows, and be C-contiguous")

    def _check_byte_order(self, refusal: type[Exception]) -> None:
        if not self.dtype.isnative:
            raise refusal(
                f"{self.filename} is big-endian ({self.dtype}), and GPUs are little-endian: save "
                "it again after `astype(dtype.newbyteorder('<'))`"
            )

    def _prepare_for_kernels(self, refusal: type[Exception]) -> None:
        """Refuses what a kernel would misread, or fail on and take its context along."""
        prepare_cupy()
        self._check_byte_order(refusal)
        # NumPy aligns a complex number as its parts, and CUDA as a whole.
        alignment = self.itemsize if self.dtype.kind == "c" else self.dtype.alignment
        strides = [stride for stride, n in zip(self.strides, self.shape, strict=True) if n > 1]
        if self.size and any(step % alignment for step in (self._address, *strides)):
            raise refusal(
                f"{self.filename}: kernels need {self.dtype} aligned to {alignment} bytes, and the "
                f"array has offset {self.offset} and strides {self.strides}"
            )


def view(
    source: Source,
    offset: int,
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
    order: Literal["C", "F"] = "C",
    strides: tuple[int, ...] | None = None,
) -> Array:
    """The array whose first element is at `offset` in the file."""
    mapping = source.mapping
    memory = np.asarray(mapping) if mapping.size else np.empty(0, np.uint8)
    if source.mode == "r":
        memory.flags.writeable = False
    array = Array(shape, dtype, memory, offset - mapping.offset, strides, order)
    array._source = source
    return array


def flush_on_leaving(mapping: Mapping, exception: type[BaseException] | None) -> None:
    """Ends a `with` block, but does not make Ctrl-C wait for the call that it has interrupted."""
    if exception is None or not is_stuck():
        mapping.flush()


def _reopen(
    path: str,
    mode: Mode,
    offset: int,
    size: int,
    lead: int,
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
    strides: tuple[int, ...],
) -> Array:
    source = Source(map_range(path, mode, offset, size, None), path, mode)
    return view(source, offset + lead, shape, dtype, strides=strides)


def _number_of(word: str, words: tuple[str, ...]) -> int:
    if word not in words:
        raise ValueError(f"{word!r} is not one of {words}")
    return words.index(word)
