"""Stands in for `mx.fast.metal_kernel` where there is no Metal: clang compiles the source that MLX generates, as C++.

Inputs are evaluated and results computed at once, so a kernel cannot be called under `mx.compile`.

Metal accepts these, and the shim does not:
- copying a struct out of device memory, or calling its methods there; read its fields through a pointer;
- making a vector other than as `float4(...)`, and making one in a constant expression;
- lanes of one SIMD group that wait at different SIMD operations, as after an `if` that has one;
- atomics, matrices, and whatever else metal_shim.h does not have yet.
"""

import ctypes
import re
import shutil
import subprocess
import threading
from pathlib import Path

import mlx.core as mx
import numpy as np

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
static void shim_run(const uintptr_t *buffers, const shim::Thread &self) {{ {call}; }}
shim::Kernel shim_kernel = {{shim_run, __start_shim_memory, __stop_shim_memory}};
"""

_metal_kernel = mx.fast.metal_kernel  # MLX's own, which tests go on to replace with ours


class Shim:
    def __init__(self, folder):
        self._folder, self._kernels = folder, {}
        self._lock = threading.Lock()  # there is one set of fibres
        self._scheduler = folder / "scheduler.so"
        _clang(*LANGUAGE, *WARNINGS, "-O2", "-shared", HEADER.with_suffix(".cpp"), "-o", self._scheduler)
        self._dispatch = ctypes.CDLL(str(self._scheduler)).dispatch
        self._dispatch.restype = ctypes.c_char_p

    def metal_kernel(self, name, input_names, output_names, source, header="", ensure_row_contiguous=True, **options):
        kernel = _metal_kernel(name, input_names, output_names, source, header, ensure_row_contiguous, **options)

        def run(*, inputs, output_shapes, output_dtypes, grid, threadgroup, init_value=None, **options):
            inputs = [each if isinstance(each, mx.array) else mx.array(each) for each in inputs]
            shapes = dict(output_shapes=output_shapes, output_dtypes=output_dtypes, grid=grid, threadgroup=threadgroup)
            function, program = generate(kernel, inputs, **shapes, **options)

            buffers = {}
            for label, array in zip(input_names, inputs, strict=True):
                buffers |= _input_buffers(label, array, ensure_row_contiguous)
            for label, shape, dtype in zip(output_names, output_shapes, output_dtypes, strict=True):
                buffers[label] = _output_buffer(shape, dtype, init_value)
            self._run(function, program, buffers, (*grid, *threadgroup))
            outputs = zip(output_names, output_dtypes, strict=True)
            return [from_host(buffers[label], type_name(dtype)) for label, dtype in outputs]

        return run

    def _run(self, function, program, buffers, sizes):
        with self._lock:
            if program not in self._kernels:
                self._kernels[program] = self._compile(function, program)
            library, labels = self._kernels[program]
            addresses = (ctypes.c_void_p * len(labels))(*[buffers[label].ctypes.data for label in labels])
            if problem := self._dispatch(library.shim_kernel, addresses, (ctypes.c_uint * 6)(*sizes)):
                raise RuntimeError(problem.decode())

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
        _clang("-O1", "-shared", "-Wl,--no-undefined", ir, self._scheduler, "-o", library)
        return ctypes.CDLL(str(library)), labels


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
