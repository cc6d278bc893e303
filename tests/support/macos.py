"""A stand-in for a Mac, under which mlxmoe takes its macOS and GPU branches. MLX still computes on the CPU.

To run a command under it: `python -m tests.support.macos generate -p Hello`, or `python -m tests.support.macos chat`.
"""

import ctypes
import fcntl
import math
import mmap
import os
import platform
import struct
import sys
import threading
from contextlib import contextmanager
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_size_t, c_uint32, c_void_p
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import mlx.core as mx
import numpy as np
import psutil
import pytest

import mlxmoe
from mlxmoe import macos

GB, GIB, PAGE, F_NOCACHE = 10**9, 2**30, 16384, 48
NORMAL, WARNING, CRITICAL = 1, 2, 4
# `struct vm_statistics64`, in xnu's osfmk/mach/vm_statistics.h.
VM_STATISTICS = struct.Struct("<4I9Q2I4Q4IQ")


@dataclass
class Mac:
    memory: int = 32 * GIB
    held: int = 8 * GB  # by the system and other programs
    pressure: int = NORMAL
    max_buffer_length: int = 16 * GIB
    vm_stat: dict | None = None  # pages as `vm_stat` names them, in place of those made from `held`
    sysctls: dict = field(default_factory=lambda: {"machdep.cpu.brand_string": b"Apple M2 Pro\0"})

    wired_limits: list = field(default_factory=lambda: [0])
    disk_policies: dict = field(default_factory=dict)  # by thread
    direct_reads: int = 0
    cached_anyway: int = 0  # uncached reads that macOS would have passed through its cache

    @property
    def working_set(self):
        return self.memory * 2 // 3 if self.memory <= 36 * GIB else self.memory * 3 // 4

    def pages(self):
        """As on a Mac that has been up for a while: little is free, files fill the rest, and half is inactive."""
        if self.vm_stat:
            return self.vm_stat
        total, held = self.memory // PAGE, (self.held + mx.get_active_memory()) // PAGE
        wired, purgeable, rest = held // 4, total // 200, max(0, total - held)
        free, speculative = rest // 100, rest // 500
        anonymous, files = held - wired + purgeable, max(0, rest - free - purgeable)
        active = (anonymous + files - speculative) // 2
        return {
            "free": free, "active": active, "inactive": active, "speculative": speculative, "wired down": wired,
            "purgeable": purgeable, "file-backed": files, "anonymous": anonymous,
        }  # fmt: skip


def _lib_system(mac):
    """Real function pointers, so that arguments are converted as they are for C."""

    @CFUNCTYPE(c_int, c_uint32, c_int, c_void_p, POINTER(c_uint32))
    def host_statistics64(host, flavor, into, words):
        if (host, flavor) != (2563, 4) or words[0] < VM_STATISTICS.size // 4:
            return 5
        n = mac.pages()
        queues = n["free"] + n["speculative"], n["active"], n["inactive"], n["wired down"]  # vm_stat subtracts it again
        events = [2**40 + 7] * 4
        rest = n["purgeable"], n["speculative"], *events, 12345, 0, n["file-backed"], n["anonymous"], 54321
        ctypes.memmove(into, VM_STATISTICS.pack(*queues, *(events * 3)[:9], *rest), VM_STATISTICS.size)
        return 0

    @CFUNCTYPE(c_int, c_char_p, c_void_p, POINTER(c_size_t), c_void_p, c_size_t)
    def sysctlbyname(name, into, size, *_):
        known = {"kern.memorystatus_vm_pressure_level": struct.pack("<I", mac.pressure)} | mac.sysctls
        if (value := known.get(name.decode())) is None or len(value) > size[0]:
            return -1
        ctypes.memmove(into, value, len(value))
        size[0] = len(value)
        return 0

    @CFUNCTYPE(c_int, c_int, c_int, c_int)
    def setiopolicy_np(*policy):
        mac.disk_policies[threading.get_ident()] = policy
        return 0

    functions = dict(host_statistics64=host_statistics64, sysctlbyname=sysctlbyname, setiopolicy_np=setiopolicy_np)
    return SimpleNamespace(mach_host_self=lambda: 2563, **functions)


def _patch_system(mac, patch):
    # Only for our own modules: libraries would go looking for the rest of macOS.
    darwin = type("sys", (), {"platform": "darwin", "__getattr__": lambda _, name: getattr(sys, name)})()
    package = Path(mlxmoe.__file__).parent
    for path in package.rglob("[!_]*.py"):
        if "sys.platform" in path.read_text():
            patch.setattr(
                import_module(".".join(path.relative_to(package.parent).with_suffix("").parts)), "sys", darwin
            )
    open_library, memory = ctypes.CDLL, psutil.virtual_memory()
    patch.setattr(
        ctypes, "CDLL", lambda name, **kw: _lib_system(mac) if "libSystem" in str(name) else open_library(name, **kw)
    )
    patch.setattr(platform, "mac_ver", lambda: ("15.5", ("", "", ""), "arm64"))
    patch.setattr(mmap, "PAGESIZE", PAGE)

    def virtual_memory():
        pages = mac.pages()
        return memory._replace(total=mac.memory, available=(pages["free"] + pages["inactive"]) * PAGE)

    patch.setattr(psutil, "virtual_memory", virtual_memory)
    for owner, name in ((os, "O_DIRECT"), (os, "sched_getaffinity"), (os, "posix_fadvise"), (mmap, "MADV_HUGEPAGE")):
        patch.delattr(owner, name, raising=False)


def _patch_disk(mac, patch):
    uncached, control, preadv, close = set(), fcntl.fcntl, os.preadv, os.close

    def set_flag(file, command, *value):
        if command != F_NOCACHE:
            return control(file, command, *value)
        if isinstance(file, int):
            uncached.add(file)
        return 0

    def read(descriptor, buffers, offset):
        if descriptor in uncached:
            spans = [np.frombuffer(buffer, np.uint8) for buffer in buffers]
            edges = [offset, *(n for span in spans if len(span) for n in (span.ctypes.data, len(span)))]
            mac.direct_reads += 1
            mac.cached_anyway += any(edge % PAGE for edge in edges)
        return preadv(descriptor, buffers, offset)

    patch.setattr(fcntl, "F_NOCACHE", F_NOCACHE, raising=False)
    patch.setattr(fcntl, "fcntl", set_flag)
    patch.setattr(os, "preadv", read)
    patch.setattr(os, "close", lambda descriptor: uncached.discard(descriptor) or close(descriptor))


def _patch_metal(mac, patch):
    zeros, asarray, gather_mm = mx.zeros, mx.asarray, mx.gather_mm

    def device_info():
        limits = {"max_recommended_working_set_size": mac.working_set, "max_buffer_length": mac.max_buffer_length}
        return {"device_name": "Apple M2 Pro", "memory_size": mac.memory} | limits

    def set_wired_limit(limit):
        if limit > mac.working_set:
            raise ValueError("A wired limit above the working set is not allowed.")
        mac.wired_limits.append(limit)
        return mac.wired_limits[-2]

    def bounded_zeros(shape, dtype=mx.float32, **options):
        if (size := math.prod(np.atleast_1d(shape).tolist()) * dtype.size) > mac.max_buffer_length:
            raise RuntimeError(f"{size} bytes are more than one of Metal's buffers can hold.")
        return zeros(shape, dtype, **options)

    def importing(values, copy=None):
        if copy is not False:
            return asarray(values, copy=copy)
        file = np.frombuffer(values.base.base.base, np.uint8)  # the mapping that it is a strided view of
        start = values.ctypes.data - file.ctypes.data
        if start % PAGE or values.nbytes % PAGE:
            raise ValueError("Metal takes only whole pages.")
        pages = file[start : start + values.nbytes]  # this system's last page is shorter than a Mac's
        return mx.array(np.pad(pages, (0, values.nbytes - len(pages))).view(values.dtype))

    def any_float(a, b, *indices, **options):
        return gather_mm(a.astype(mx.float32), b.astype(mx.float32), *indices, **options).astype(a.dtype)

    patch.setattr(mx, "default_device", lambda: mx.Device(mx.gpu))
    stand_ins = dict(zeros=bounded_zeros, asarray=importing, gather_mm=any_float)
    for name, function in (stand_ins | dict(device_info=device_info, set_wired_limit=set_wired_limit)).items():
        patch.setattr(mx, name, function)


@contextmanager
def standing_in(**settings):
    """Close models before it ends."""
    mac = Mac(**settings)
    import_module("mlx_lm.generate")  # which makes a stream on the default device
    cache_limit = mx.set_cache_limit(mac.working_set)  # Metal's default is at least this
    with pytest.MonkeyPatch.context() as patch:
        for part in (_patch_system, _patch_disk, _patch_metal):
            part(mac, patch)
        for remembered in (macos._system, macos._host):
            remembered.cache_clear()
        try:
            yield mac
        finally:
            mx.set_cache_limit(cache_limit)


if __name__ == "__main__":
    is_chat = sys.argv[1:2] == ["chat"]
    with standing_in():
        status = import_module("mlxmoe_chat.main" if is_chat else "mlxmoe.cli.main").main(sys.argv[1 + is_chat :])
    sys.exit(status)
