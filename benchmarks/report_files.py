"""The models that the report times. Each is made once, and kept in the report's folder."""

import shutil
import subprocess
import sys
from pathlib import Path

from tests.support import llama_cpp

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
# The names of make_shapes.py, and the models whose layers those are.
SHAPES = {
    "qwen3.5": "Qwen3.5-35B-A3B",
    "gemma4": "Gemma 4 26B-A4B",
    "glm4.7-flash": "GLM-4.7-Flash",
    "gpt-oss": "gpt-oss-20b",
    "nemotron3-nano": "Nemotron 3 Nano",
}


def granite(folder: Path) -> Path:
    """The real Granite as a Q4_0 file. Making it needs torch, llama.cpp's source in LLAMA_CPP, and llama-quantize."""
    return llama_cpp.real_gguf(GRANITE, "Q4_0", folder)


def shape(folder: Path, name: str) -> Path:
    """A random model with a few of a real one's layers. Making it needs what `granite` does."""
    path = folder / f"{name}.gguf"
    if not path.exists():
        unfinished = folder / "unfinished-shape"
        unfinished.mkdir(exist_ok=True)
        subprocess.run([sys.executable, "-m", "benchmarks.make_shapes", unfinished, name], check=True)
        (unfinished / path.name).rename(path)
        shutil.rmtree(unfinished)
    return path


def large(folder: Path, layers: int) -> Path:
    """A random model of OLMoE's architecture, with 0.9 GB of experts in each layer."""
    path = folder / f"olmoe-{layers}-layers.gguf"
    if not path.exists():
        unfinished = folder / "unfinished-large"
        line = [sys.executable, "-m", "benchmarks.make_olmoe_gguf", unfinished, f"--layers={layers}", "--experts=256"]
        subprocess.run(line, check=True)
        unfinished.rename(path)
    return path
