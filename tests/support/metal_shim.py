"""Stands in for `mx.fast.metal_kernel` where there is no Metal: clang compiles the source that MLX generates, as C++.

Inputs are evaluated and results computed at once, so a kernel cannot be called under `mx.compile`.
A load or store that is out of bounds or misaligned is an error, which on a GPU it need not be.

Metal accepts these, and the shim does not:
- copying a struct out of device memory, or calling its methods there; read its fields through a pointer;
- making a vector other than as `float4(...)`, and making one in a constant expression;
- lanes of one SIMD group that wait at different SIMD operations, as after an `if` that has one;
- atomics, and whatever else metal_shim.h does not have yet.
"""

import ctypes
import re
import shutil
import subprocess
import threading
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
from numpy.lib.array_utils import byte_bounds

from mlxmoe import machine
from mlxmoe.experts import build_ahead
from mlxmoe.kernels.dtypes import from_host, numpy_type, to_host, type_name

HEADER = Path(__file__).resolve().parents[1] / "kernels/metal_shim.h"
CLANG = shutil.which("clang++-19") or "clang++"  # Debian 12's default is too old
LANGUAGE = [
    "-std=c++17",
    "-march=native",  # for halves and fma in hardware
    "-fno-exceptions",
    "-fsigned-char",
    "-fno-strict-aliasing",
    "-flax-vector-conversions=none",
    "-cl-single-precision-constant",  # 0.1 is a float
    "-ffp-contract=off",
    "-Xclang=-ffloat16-excess-precision=none",
    "-Xclang=-fbfloat16-excess-precision=none",
]
WARNINGS = [
    "-Wall",
    "-Werror",
    "-Wno-unused",
    "-Wno-unknown-attributes",  # [[kernel]], [[buffer(0)]]
    "-Wno-duplicate-decl-specifier",  # `constant` implies const
    "-Wno-user-defined-literals",  # 1.0h
    "-Wno-pass-failed",  # a loop that was not unrolled as asked
    "-Wimplicit-float-conversion",
    "-Wno-error=implicit-float-conversion",  # only those to bfloat are errors
]
MOST_BUFFERS = 31

VECTOR_CONSTRUCTOR = re.compile(r"\b((?:packed_)?(?:u?char|u?short|u?int|half|b?float)[234])\(")
THREADGROUP_VARIABLE = re.compile(r"\bthreadgroup [\w :<>,]+[\[;]")  # no * or &, so not a pointer to one
INSTANTIATION = re.compile(r"^template \[\[host_name.* decltype\((.*)\) .*\n\Z", re.MULTILINE)
PARAMETER = re.compile(r"^  (.+) (\w+) \[\[(\w+)", re.MULTILINE)
LAUNCHER = """
extern "C" [[gnu::weak, gnu::visibility("hidden")]] char __start_shim_memory[], __stop_shim_memory[];
extern "C" [[gnu::visibility("hidden")]] char __ehdr_start[], _end[];
static void shim_run(const uintptr_t *buffers, const shim::Thread &self) {{ {call}; }}
shim::Kernel shim_kernel = {{shim_run, __start_shim_memory, __stop_shim_memory, __ehdr_start, _end}};
"""
# In LLVM's text: the type, the address space, the pointer and the alignment.
ACCESS = re.compile(
    r"^  (?:%\S+ = load|store) (<[^>]+>|ptr addrspace\(\d\)|\w+).*?, ptr addrspace\((\d)\) (.+), align (\d+).*",
    re.MULTILINE,
)

# With a GPU they need no compiler of ours, and so run with the other tests.
metal_source = pytest.mark.usefixtures("home") if machine.has_gpu() else pytest.mark.metal_source

_metal_kernel = mx.fast.metal_kernel  # MLX's own, which tests go on to replace with ours


class _Buffer(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in ("start", "size", "last_readers", "fetched")]


class Shim:
    def __init__(self, folder):
        self.dispatches = (
            None  # make it a list, to be given each kernel's name and the bytes that it fetched of `uint8`s
        )
        self._folder, self._kernels = folder, {}
        self._lock = threading.Lock()  # there is one set of fibres
        self._scheduler = folder / "scheduler.so"
        _clang(*LANGUAGE, *WARNINGS, "-O2", "-shared", HEADER.with_suffix(".cpp"), "-o", self._scheduler)
        self._dispatch = ctypes.CDLL(str(self._scheduler)).dispatch
        self._dispatch.restype = ctypes.c_char_p

    def metal_kernel(self, name, input_names, output_names, source, header="", ensure_row_contiguous=True, **options):
        kernel = _metal_kernel(name, input_names, output_names, source, header, ensure_row_contiguous, **options)

        def run(*, inputs, output_shapes, output_dtypes, grid, threadgroup, init_value=None, **options):
            build_ahead.settle()  # Metal would leave the inputs lazy
            inputs = [each if isinstance(each, mx.array) else mx.array(each) for each in inputs]
            shapes = dict(output_shapes=output_shapes, output_dtypes=output_dtypes, grid=grid, threadgroup=threadgroup)
            function, program = generate(kernel, inputs, **shapes, **options)

            buffers = {}
            for label, array in zip(input_names, inputs, strict=True):
                buffers |= _input_buffers(label, array, ensure_row_contiguous)
            for label, shape, dtype in zip(output_names, output_shapes, output_dtypes, strict=True):
                buffers[label] = _output_buffer(shape, dtype, init_value)
            fetched = self._run(function, program, buffers, (*grid, *threadgroup))
            if self.dispatches is not None:
                self.dispatches.append((name, fetched))
            outputs = zip(output_names, output_dtypes, strict=True)
            return [from_host(buffers[label], type_name(dtype)) for label, dtype in outputs]

        return run

    def _run(self, function, program, buffers, sizes):
        with self._lock:
            if program not in self._kernels:
                self._kernels[program] = self._compile(function, program)
            library, labels = self._kernels[program]
            table, readers = (_Buffer * len(labels))(), []
            for entry, values in zip(table, map(buffers.get, labels), strict=True):
                entry.start, entry.size = values.ctypes.data, byte_bounds(values)[1] - values.ctypes.data
                if self.dispatches is not None and values.dtype == np.uint8:
                    readers.append(np.zeros(entry.size, np.uint32))
                    entry.last_readers = readers[-1].ctypes.data
            if problem := self._dispatch(library.shim_kernel, table, len(table), (ctypes.c_uint * 6)(*sizes)):
                raise RuntimeError(problem.decode())
            return sum(entry.fetched for entry in table)

    def _compile(self, function, program):
        """The library, and the names of its buffers in order."""
        source, labels = _as_cpp(function, program)
        cpp, ir, library = (self._folder / f"{len(self._kernels)}.{suffix}" for suffix in ("cpp", "ll", "so"))
        cpp.write_text(source)
        # Clang allows two things that Metal does not. One shows in its warnings, and one in the unoptimized code.
        unoptimized = ["-O1", "-Xclang=-disable-llvm-passes", "-S", "-emit-llvm"]
        warnings = _clang(*LANGUAGE, *WARNINGS, *unoptimized, "-include", HEADER, cpp, "-o", ir)
        if found := re.search(r".*implicit conversion.* to '.*__bf16.*\n.*", warnings):
            raise RuntimeError(f"Metal converts to bfloat only explicitly: {found[0]}")
        if found := re.search(r"addrspacecast.*", ir.read_text()):
            raise RuntimeError(f"{cpp} casts a pointer to another address space: {found[0]}")
        ir.write_text(ACCESS.sub(_checked, ir.read_text()) + "declare void @shim_access(i64, i64, i64, i32)\n")
        _clang("-O1", "-shared", "-Wl,--no-undefined", ir, self._scheduler, "-o", library)
        return ctypes.CDLL(str(library)), labels


def _checked(access):
    """Clang's sanitizers pass over other address spaces, so the check goes into the code by hand."""
    kind, space, pointer, alignment = access.groups()
    address, size = f"%address{access.start()}", f"ptrtoint (ptr getelementptr ({kind}, ptr null, i32 1) to i64)"
    return (
        f"  {address} = ptrtoint ptr addrspace({space}) {pointer} to i64\n"
        f"  call void @shim_access(i64 {address}, i64 {size}, i64 {alignment}, i32 {space})\n{access[0]}"
    )


def generate(kernel, inputs, **arguments):
    """The name and the source that MLX would give Metal. Without a GPU, it writes them only while exporting."""
    records = []
    mx.export_function(records.append, lambda *inputs: kernel(inputs=list(inputs), **arguments), *inputs)
    (record,) = (each for each in records if each.get("name") == "CustomKernel")
    return record["arguments"][:2]


def _as_cpp(function, program):
    signature = program.partition(f"[[kernel]] void {function}(")[2].partition(") {\n")[0]
    labels, arguments = [], []
    for kind, label, attribute in PARAMETER.findall(signature):
        if attribute == "buffer":
            pointer = f"({kind[:-1]} *)buffers[{len(labels)}]"
            arguments.append(f"*{pointer}" if kind.endswith("&") else pointer)
            labels.append(label)
        else:
            arguments.append(f"self.{attribute}")
    if len(labels) > MOST_BUFFERS:
        raise RuntimeError(f"a kernel has more than {MOST_BUFFERS} buffers")

    if instantiation := INSTANTIATION.search(program):  # C++ allows no attributes on one
        function, program = instantiation[1], program[: instantiation.start()]
    program = VECTOR_CONSTRUCTOR.sub(r"shim::construct<\1>(", program)
    program = THREADGROUP_VARIABLE.sub(r'[[gnu::section("shim_memory")]] static \g<0>', program)
    return program + LAUNCHER.format(call=f"{function}({', '.join(arguments)})"), labels


def _input_buffers(label, array, row_contiguous):
    values = np.asarray(to_host(array), order="C" if row_contiguous else "K")
    return {
        label: values,
        f"{label}_shape": np.array(values.shape, np.int32),
        f"{label}_strides": np.array(values.strides, np.int64) // values.itemsize,
        f"{label}_ndim": np.array(values.ndim, np.int32),
    }


def _output_buffer(shape, dtype, init_value):
    if init_value is not None:
        return np.array(to_host(mx.full(shape, init_value, dtype)), order="C")
    values = np.empty(shape, numpy_type(type_name(dtype)))
    values.reshape(-1).view(np.uint8)[:] = 255  # NaN, so that a place that is never written shows
    return values


def _clang(*arguments):
    result = subprocess.run([CLANG, "-fPIC", *arguments], capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(result.stderr)
    return result.stderr
