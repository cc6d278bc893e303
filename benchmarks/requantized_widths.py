"""What it costs to re-express a GGUF file's awkward types at each of MLX's widths.

The file as it is and each copy are run in the exact mode, over the same text. On a short text perplexity moves either
way by chance, so this also gives the KL divergence, which is the rise in log perplexity to be expected if the file as
it is were right.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import mlxmoe
from mlxmoe.convert.copies import convert
from mlxmoe.convert.recipe import Recipe
from mlxmoe.kernels import reencode

WINDOW = 256


def log_probabilities(source: Path, tokens: list[int]) -> NDArray[np.float32]:
    """Of each token's alternatives. Each window opens with the start token, without which models are erratic."""
    with mlxmoe.load(source, backend="native", dtype="float32") as model:
        windows = (
            [model.tokenizer.bos_token_id, *tokens[at : at + WINDOW - 1]] for at in range(0, len(tokens), WINDOW)
        )
        logits = np.concatenate([model.forward(ids, model.new_cache()) for ids in windows])
    logits -= logits.max(axis=1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--windows", type=int, default=6)
    parser.add_argument("--bits", type=int, nargs="+", default=[5, 6, 8])
    arguments = parser.parse_args()
    for path in arguments.files:
        tokens = mlxmoe.load_tokenizer(path).encode(arguments.text.read_text("utf-8"))[: arguments.windows * WINDOW]
        stored, truth = log_probabilities(path, tokens), (np.arange(len(tokens)), tokens)
        kinds = ", ".join(mlxmoe.describe(path, backend="native").encodings)
        print(f"{path.name} ({kinds}): perplexity {np.exp(-stored[truth].mean()):.3f}", flush=True)
        for bits in arguments.bits:
            reencode.REQUANTIZED_BITS = bits
            with tempfile.TemporaryDirectory() as folder:
                convert(path, Path(folder), Recipe(), overwrite=False, report=lambda _: None)
                loss = stored - log_probabilities(Path(folder), tokens)
            divergence = (np.exp(stored) * loss).sum(axis=1).mean()
            print(f"  {bits} bits: perplexity {np.expm1(loss[truth].mean()):+.2%}, KL {divergence:.4f}", flush=True)


if __name__ == "__main__":
    main()
