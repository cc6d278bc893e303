"""The calls into macOS that neither Python nor psutil makes. Layouts and numbers are those of its public headers."""

import ctypes
import mmap
from ctypes import c_size_t, c_uint32, c_uint64
from functools import cache

from mlxmoe.errors import Error

HOST_VM_INFO64 = 4
IOPOL_TYPE_DISK, IOPOL_SCOPE_THREAD = 0, 1
# The mildest of the low tiers. A throttled thread sleeps for up to 5 ms after a read; at the next tier, for 15.
IOPOL_STANDARD = 5


class VmStatistics64(ctypes.Structure):
    """In pages. Later systems append fields, and fill only as many as they are given room for."""

    _fields_ = (
        ("free_count", c_uint32),
        ("_queues", c_uint32 * 3),
        ("_events", c_uint64 * 9),
        ("purgeable_count", c_uint32),
        ("speculative_count", c_uint32),
        ("_compressor", c_uint64 * 5),
        ("external_page_count", c_uint32),
        ("internal_page_count", c_uint32),
        ("_uncompressed", c_uint64),
    )


@cache
def _system() -> ctypes.CDLL:
    return ctypes.CDLL("/usr/lib/libSystem.B.dylib")


@cache
def _host() -> int:
    return int(_system().mach_host_self())  # once, as each call takes a reference to the port


def available_memory() -> int:
    """What can be had without compressing or swapping: free, purgeable and file-backed pages.

    psutil gives free and inactive ones, but macOS keeps about half of memory inactive, whether or not it is in use.
    """
    pages, words = VmStatistics64(), c_uint32(ctypes.sizeof(VmStatistics64) // 4)
    if failure := _system().host_statistics64(_host(), HOST_VM_INFO64, ctypes.pointer(pages), ctypes.pointer(words)):
        raise Error(f"macOS will not say how much memory is free: host_statistics64 returned {failure}.")
    # Speculative pages are among both the free and the file-backed ones.
    count: int = pages.free_count - pages.speculative_count + pages.external_page_count + pages.purgeable_count
    return count * mmap.PAGESIZE


def sysctl(name: str) -> bytes:
    """Empty if there is no such value, or a sandbox hides it."""
    value, size = ctypes.create_string_buffer(256), c_size_t(256)
    failed = _system().sysctlbyname(name.encode(), value, ctypes.pointer(size), None, c_size_t(0))
    return b"" if failed else value.raw[: size.value]


def sysctl_number(name: str) -> int:
    return int.from_bytes(sysctl(name), "little")


def lower_disk_priority() -> None:
    """Of the calling thread."""
    _system().setiopolicy_np(IOPOL_TYPE_DISK, IOPOL_SCOPE_THREAD, IOPOL_STANDARD)
