"""A real, tiny MoE model whose weights make it say what a test wants.

Its layers add nothing to the residual stream, and its head sends each token of the script to the next.
"""

import json

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten
from tokenizers import Tokenizer

from tests.support import tiny
from tests.support.families import VOCABULARY


def write_scripted_model(folder, pieces, template=tiny.TEMPLATE, **changes):
    """Every reply is these pieces, a token each, and then the end of the turn. There is room for 60."""
    if template and "think>" in "".join(pieces):
        template += "{# it reasons between <think> and </think> #}"
    config = tiny.config_of("olmoe", vocab_size=VOCABULARY + len(pieces), **changes)
    weights = dict(tree_flatten(tiny.random_model(config).parameters()))
    script = range(VOCABULARY, VOCABULARY + len(pieces))
    embedding, head = np.zeros((2, config["vocab_size"], 64), np.float32)
    embedding[:VOCABULARY, 0] = 1
    embedding[script, 1 : len(pieces) + 1] = np.eye(len(pieces))
    head[[*script, tiny.END_OF_TURN if template else tiny.EOS], range(len(pieces) + 1)] = 20
    weights |= {
        name: mx.zeros_like(array) for name, array in weights.items() if "o_proj" in name or "down_proj" in name
    }
    weights |= {"model.embed_tokens.weight": mx.array(embedding), "lm_head.weight": mx.array(head)}
    tiny.save(folder, config, weights, template)

    # As ordinary tokens, spelled as bytes, which no merge leads to.
    described = json.loads((folder / "tokenizer.json").read_text("utf-8"))
    spell = Tokenizer.from_str(json.dumps(described)).pre_tokenizer.pre_tokenize_str
    vocabulary = described["model"]["vocab"]
    for token, piece in zip(script, pieces, strict=True):
        spelled = "".join(part for part, _ in spell(piece))
        assert spelled not in vocabulary, f"{piece!r} is already a token"
        vocabulary[spelled] = token
    (folder / "tokenizer.json").write_text(json.dumps(described))
    return folder
