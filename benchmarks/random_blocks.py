"""Copies a GGUF file with random weights, in the mix of types that llama-quantize would choose, in a few seconds.

usage: python -m benchmarks.random_blocks SOURCE TARGET TYPE      with llama-quantize on PATH

llama.cpp quantizes a few normal weights to each type, and every matrix is drawn from those blocks. Routers and norms
stay as they are. Such a file is as fast to run as a real one, and says nothing sensible.
"""

import ctypes
import re
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

import gguf
import numpy as np

ROWS, COLUMNS, DEVIATION = 256, 1024, 0.02


@cache
def blocks_of(kind: gguf.GGMLQuantizationType) -> np.ndarray:
    programs = Path(shutil.which("llama-quantize") or "").resolve().parent
    ggml = ctypes.CDLL(str(next(path for each in (".", "../lib") for path in (programs / each).glob("libggml-base.*"))))
    weights = np.random.default_rng(0).standard_normal((ROWS, COLUMNS), np.float32) * DEVIATION
    count, size = gguf.GGML_QUANT_SIZES[kind]
    blocks, importance = np.empty((weights.size // count, size), np.uint8), np.ones(COLUMNS, np.float32)
    sizes = map(ctypes.c_int64, (0, ROWS, COLUMNS))
    ggml.ggml_quantize_chunk(int(kind), weights.ctypes, blocks.ctypes, *sizes, importance.ctypes)
    return blocks


def write(source: Path, target: Path, mix: str) -> None:
    plan = subprocess.run(["llama-quantize", "--dry-run", source, mix], capture_output=True, check=True).stderr
    kinds = dict(re.findall(r"\] (\S+) +- \[.* MiB \((\w+)\)", plan.decode(errors="replace")))
    reader, rng = gguf.GGUFReader(source), np.random.default_rng(0)
    writer = gguf.GGUFWriter(target, reader.fields["general.architecture"].contents())
    for name, field in reader.fields.items():
        if not name.startswith("GGUF.") and name != "general.architecture":
            writer.add_key_value(name, field.contents(), *field.types)
    for tensor in reader.tensors:
        data, kind = tensor.data, tensor.tensor_type
        if tensor.name in kinds:
            kind = gguf.GGMLQuantizationType[kinds[tensor.name].upper()]
            drawn = rng.integers(len(blocks_of(kind)), size=tensor.n_elements // gguf.GGML_QUANT_SIZES[kind][0])
            data = blocks_of(kind).take(drawn, axis=0).reshape(*data.shape[:-1], -1)
        writer.add_tensor(tensor.name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    write(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3])
