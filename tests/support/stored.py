"""Rebuilds the models of tests/stored, which keeps each safetensors file's header and none of its tensors."""

import json
import os
import shutil
import zlib

import mlx.core as mx
import numpy as np

MODIFIED = 1_700_000_000  # seconds; a converted copy's fingerprint covers its source's times


def tensor(name, shape):
    """The stored routers were trained on these values. NumPy promises that RandomState's never change."""
    noise = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
    values = noise / np.sqrt(shape[-1]) if len(shape) > 1 else 0.2 * noise + ("norm" in name and "weight" in name)
    return values.astype(np.float32)


def _contents(name, header, quantization):
    layer, _, part = name.rpartition(".")
    if f"{layer}.scales" not in header:
        return tensor(name, header[name]["shape"])
    settings = quantization.get(layer, quantization)
    *rows, groups = header[f"{layer}.scales"]["shape"]
    weight = mx.array(tensor(f"{layer}.weight", (*rows, groups * settings["group_size"])))
    return np.array(
        mx.quantize(weight, settings["group_size"], settings["bits"])[("weight", "scales", "biases").index(part)]
    )


def rebuild(records, folder):
    shutil.copytree(records, folder, ignore=shutil.ignore_patterns("*.header"))
    quantization = json.loads((records / "config.json").read_text()).get("quantization")
    for path in records.glob("*.header"):
        text = path.read_bytes()
        header = json.loads(text)
        with (folder / path.stem).open("wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            for name in header.keys() - {"__metadata__"}:
                file.seek(8 + len(text) + header[name]["data_offsets"][0])
                file.write(_contents(name, header, quantization).tobytes())
    for path in folder.iterdir():
        os.utime(path, (MODIFIED, MODIFIED))
    return folder


def put_in_hub_cache(records, cache, repo):
    """Under a Hub id, so that no record names a path."""
    root, commit = cache / f"models--{repo.replace('/', '--')}", "0" * 40
    (root / "refs").mkdir(parents=True)
    (root / "refs/main").write_text(commit)
    return rebuild(records, root / "snapshots" / commit)
