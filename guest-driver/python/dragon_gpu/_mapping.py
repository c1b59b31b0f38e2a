"""A mapped range of a file. Arrays hold it as their base, and the last to go unmaps it."""

from __future__ import annotations

import _thread
import atexit
import mmap
import os
import stat
import sys
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from ctypes import c_void_p
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from . import _library
from ._waiting import interruptibly, is_stuck

Mode = Literal["r", "c", "r+", "w+"]

_FLAGS: dict[Mode, int] = {"r": 0x100, "c": 0x01, "r+": 0x03, "w+": 0x07}
_ALIGNED = 0x200
# The widest load of most kernels.
_VECTOR_BYTES = 16
_LONG_NAMES = {"readonly": "r", "copyonwrite": "c", "readwrite": "r+", "write": "w+"}
_LARGEST_PAGE = 2 << 20
_LARGEST_FILE = 2**63 - 1

_mappings: weakref.WeakValueDictionary[int, Mapping] = weakref.WeakValueDictionary()


def parse_mode(mode: str) -> Mode:
    for known in _FLAGS:
        if known == _LONG_NAMES.get(mode, mode):
            return known
    raise ValueError(f"mode must be one of {[*_FLAGS, *_LONG_NAMES]}, not {mode!r}")


def check_file(path: str, mode: Mode) -> os.stat_result:
    """Raises the exception that `open` would, since the C API has no error numbers."""
    access = os.O_RDWR if "+" in mode else os.O_RDONLY
    # Without O_NONBLOCK, opening a FIFO would wait for its other end.
    with open(path, "rb", opener=lambda path, _: os.open(path, access | os.O_NONBLOCK)) as file:
        status = os.fstat(file.fileno())
    if not stat.S_ISREG(status.st_mode):
        raise OSError(f"cannot map {path}: it is not a regular file")
    return status


class Mapping:
    """`size` bytes of a file from `offset` on. If there are none, nothing is mapped."""

    def __init__(self, path: str, mode: Mode, offset: int, size: int, page_size: int) -> None:
        self.offset, self.size, self.mode = offset, size, mode
        self.device = _library.current_device()
        self.address = 0
        self.file = os.stat(path)
        # This process is a fork of the one that mapped it, and has nothing at its address.
        self.is_inherited = False
        self._path = Path(path).absolute()
        self._pinned: list[range] = []
        if size > 0:
            address, name = c_void_p(), os.fsencode(path)
            flags = _FLAGS[mode] | (_ALIGNED if offset % _VECTOR_BYTES else 0)
            _library.call("map_range", name, offset, size, page_size, flags, address, None)
            self.address = address.value or 0
            # Exit handlers may still use arrays. libdragon unmaps after them.
            weakref.finalize(self, _unmap, self.address, os.getpid()).atexit = False
            _mappings[self.address] = self

    @property
    def __array_interface__(self) -> dict[str, Any]:
        data = (self.address, self.mode == "r")
        return {"version": 3, "shape": (self.size,), "typestr": "|u1", "data": data}

    @property
    def writes(self) -> bool:
        return "+" in self.mode

    @cached_property
    def file_bytes(self) -> memoryview:
        """Its bytes by an ordinary `mmap`, for a forked child."""
        if self.mode != "r":
            raise RuntimeError(
                f"a forked child cannot use {self._path}, which is mapped as {self.mode!r}: map it "
                "as 'r', copy the array first, or give multiprocessing the `spawn` method"
            )
        with open(self._path, "rb") as file:
            if not os.path.samestat(os.fstat(file.fileno()), self.file):
                raise OSError(f"a forked child cannot read {self._path}: another file has its name")
            whole = mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE, mmap.PROT_READ)
        return memoryview(whole)[self.offset : self.offset + self.size]

    def call(self, name: str, *arguments: object, keep: object = None) -> None:
        """Makes a call that may wait. The mapping and `keep` last until it ends, despite Ctrl-C."""

        def job() -> object:
            _library.call(name, *arguments)
            return self, keep

        interruptibly(job)

    def flush(self) -> None:
        if self.size > 0:
            self.call("flush", self.address)

    @contextmanager
    def pinning(self, span: range) -> Iterator[None]:
        if not span:
            yield
            return
        self.call("pin", span.start, len(span))
        self._pinned.append(span)
        try:
            yield
        finally:
            self._pinned.remove(span)
            self.call("unpin", span.start, len(span))
            # That has also undone the pins of pages that others share.
            for other in self._pinned:
                if max(other.start - span.stop, span.start - other.stop) < _LARGEST_PAGE:
                    self.call("pin", other.start, len(other))


def map_range(path: str, mode: Mode, offset: int, size: int, page_size: int | None) -> Mapping:
    """Gives a mapping that holds these bytes. If that fails, no file has been made or changed."""
    if not 0 <= offset <= _LARGEST_FILE - size:
        raise ValueError(f"cannot map {path}: no file has {size} bytes at offset {offset}")
    if page_size is not None and not 0 < page_size <= _LARGEST_FILE:
        raise ValueError(f"cannot map {path}: the page size is {page_size}")

    def job() -> Mapping:
        with ExitStack() as undo:
            if mode == "w+" and not os.path.lexists(path):
                # It gets the rights that NumPy would give it.
                open(path, "xb").close()
                undo.callback(os.remove, path)
            mapping = _map_existing(path, mode, offset, size, page_size or 0)
            undo.pop_all()
            return mapping

    # A new thread has device 0.
    return interruptibly(job) if _library.current_device() == 0 else job()


def create(path: str, header: bytes, size: int, page_size: int | None) -> Mapping:
    """Makes a file of a header and zeros, and maps the zeros."""
    mapping = map_range(path, "w+", len(header), size, page_size)
    with open(path, "r+b") as file:
        file.write(header)
    return mapping


def _map_existing(path: str, mode: Mode, offset: int, size: int, page_size: int) -> Mapping:
    file, end = check_file(path, mode), offset + size
    if mode == "w+" and size == 0:
        # Only a mapping may truncate, as it first takes the lock. NumPy leaves one byte too.
        Mapping(path, mode, 0, max(end, 1), page_size)
    elif mode != "w+" and file.st_size < end:
        raise ValueError(f"{path} is cut short: it has {file.st_size} bytes, and {end} are needed")
    shared = _writer_of(file, offset, end) if mode in ("r", "r+") else None
    return shared or Mapping(path, mode, offset, size, page_size)


def _writer_of(file: os.stat_result, start: int, end: int) -> Mapping | None:
    """A mapping that writes allows no other, so later arrays must view the same."""
    for mapping in _alive():
        is_of_file = os.path.samestat(mapping.file, file)
        holds = mapping.offset <= start and end <= mapping.offset + mapping.size
        if mapping.writes and is_of_file and holds and mapping.device == _library.current_device():
            return mapping
    return None


def _alive() -> list[Mapping]:
    return [mapping for weak in _mappings.valuerefs() if (mapping := weak())]


def _disown_all() -> None:
    for mapping in _alive():
        mapping.is_inherited = True
    _mappings.clear()


os.register_at_fork(after_in_child=_disown_all)


def _unmap(address: int, owner: int) -> None:
    if os.getpid() != owner:
        return
    if is_stuck():
        _thread.start_new_thread(_library.call, ("unmap", address))
    else:
        interruptibly(lambda: _library.call("unmap", address))


@atexit.register
def _flush_after_ctrl_c() -> None:
    """Python will end by the signal, so libdragon gets no chance to send what the CPU wrote."""
    if isinstance(getattr(sys, "last_value", None), KeyboardInterrupt) and not is_stuck():
        for mapping in _alive():
            if mapping.writes:
                mapping.flush()
