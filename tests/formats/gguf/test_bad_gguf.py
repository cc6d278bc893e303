import random
import struct
import tracemalloc

import gguf
import numpy as np
import pytest

import mlxmoe
from tests.support import fuzz
from tests.support.gguf_files import write_gguf
from tests.support.running import refuses

METADATA = {
    "architecture 'wombat', which mlxmoe does not open": {"general.architecture": "wombat"},
    "LoRA adapter": {"general.type": "adapter"},
    "is a draft head": {"general.architecture": "eagle3"},
    "folded with Hadamard": {"prism.hadamard.version": 1},
    "olmoe.rope.dimension_count = 4, which mlxmoe does not support": {"olmoe.rope.dimension_count": 4},
    "projector": {"general.architecture": "clip"},
    "unknown pre-tokenizer 'runes'": {"tokenizer.ggml.pre": "runes"},
    "unknown tokenizer 'bert'": {"tokenizer.ggml.model": "bert"},
    "lacks olmoe.block_count": {"olmoe.block_count": None},
    "2000000000 for olmoe.block_count": {"olmoe.block_count": 2_000_000_000},
    "0 for olmoe.attention.head_count": {"olmoe.attention.head_count": 0},
    "'two' for olmoe.expert_used_count": {"olmoe.expert_used_count": "two"},
    "99 for olmoe.expert_used_count": {"olmoe.expert_used_count": 99},
    r"its metadata calls for \[2000000000": {"olmoe.expert_count": 2_000_000_000},
    "for olmoe.rope.scaling.type": {"olmoe.rope.scaling.type": "magic", "olmoe.rope.scaling.factor": 2.0},
    "for tokenizer.ggml.merges": {"tokenizer.ggml.merges": ["no such"]},
    "for tokenizer.ggml.token_type": {"tokenizer.ggml.token_type": [1, 1]},
    "for tokenizer.ggml.tokens": {"tokenizer.ggml.tokens": [1, 2]},
}


@pytest.mark.parametrize("message", METADATA)
def test_bad_metadata(original, tmp_path, message):
    path = write_gguf(tmp_path / "model.gguf", original[1] | METADATA[message], original[2])
    with refuses(message):
        mlxmoe.load(path)


def header(tensors, keys, *rest):
    return b"GGUF" + struct.pack("<IQQ", 3, tensors, keys) + b"".join(rest) + bytes(4096)


KEY = struct.pack("<Q", 1) + b"k"
HEADERS = {
    "absurd count of .* tensors": header(2**62, 0),
    "absurd count of .* keys": header(0, 2**40),
    "absurd length": header(0, 1, struct.pack("<Q", 2**60)),
    "absurd count of .* values": header(0, 1, KEY, struct.pack("<IIQ", 9, 10, 2**33)),
    "absurd length of 1": header(0, 1, KEY, struct.pack("<IIQQ", 9, 8, 1, 2**60)),
    "truncated: its header": header(0, 1, KEY, struct.pack("<IIQ", 9, 8, 10**6)),
    "deep nesting": header(0, 1, KEY, struct.pack("<I", 9), struct.pack("<IQ", 9, 1) * 5000),
    "unknown value type 77": header(0, 1, KEY, struct.pack("<I", 77)),
    "absurd count of 99 dimensions": header(1, 0, KEY, struct.pack("<I", 99)),
    "'k' and 'l' overlap": header(
        2, 0, KEY, struct.pack("<IQIQ", 1, 32, 0, 0), KEY.replace(b"k", b"l"), struct.pack("<IQIQ", 1, 32, 0, 96)
    ),
    "absurd shape": header(1, 0, KEY, struct.pack("<IQQIQ", 2, 2**40, 2**40, 0, 0)),
    "not whole Q4_0 blocks": header(1, 0, KEY, struct.pack("<IQIQ", 1, 33, 2, 0)),
    "truncated: the tensor 'k'": header(1, 0, KEY, struct.pack("<IQIQ", 1, 32, 0, 2**63)),
    "unknown GGUF version 4": b"GGUF\4\0\0\0",
    "is truncated": b"GGUF\3",
}


@pytest.mark.parametrize("message", HEADERS)
def test_bad_headers_are_refused_without_a_large_allocation(tmp_path, message):
    (tmp_path / "model.gguf").write_bytes(HEADERS[message])
    load = mlxmoe.load
    tracemalloc.start()
    try:
        with refuses(message):
            load(tmp_path / "model.gguf")
        assert tracemalloc.get_traced_memory()[1] < 5_000_000
    finally:
        tracemalloc.stop()


def test_bad_files(original, tmp_path):
    _, metadata, tensors = original
    with refuses("big-endian"):
        mlxmoe.load(write_gguf(tmp_path / "big.gguf", metadata, {}, endianess=gguf.GGUFEndian.BIG))
    with refuses("only a vocabulary"):
        mlxmoe.load(write_gguf(tmp_path / "words.gguf", metadata, {}))
    with refuses("lacks the tensor model.layers.1.mlp.gate.weight"):
        mlxmoe.load(
            write_gguf(
                tmp_path / "less.gguf", metadata, {k: v for k, v in tensors.items() if "1.ffn_gate_inp" not in k}
            )
        )
    with refuses("does not use, blk.0.extra"):
        mlxmoe.load(
            write_gguf(tmp_path / "more.gguf", metadata, tensors | {"blk.0.extra": tensors["output_norm.weight"]})
        )
    path = write_gguf(tmp_path / "cut.gguf", metadata, tensors)
    path.write_bytes(path.read_bytes()[:-100])
    with refuses("cut.gguf is truncated"):
        mlxmoe.load(path)
    write_gguf(tmp_path / "split.gguf", metadata, tensors, split_max_tensors=10)
    (tmp_path / "split-00002-of-00003.gguf").unlink()
    with refuses("split-00002-of-00003.gguf is missing"):
        mlxmoe.load(tmp_path / "split-00001-of-00003.gguf")


@pytest.mark.parametrize(("number", "message"), [(43, "unsupported type F8_E4M3"), (99, "unknown tensor type 99")])
def test_an_unsupported_encoding_is_named_unless_the_architecture_is_too(original, tmp_path, number, message):
    for architecture, expected in (("olmoe", f"'blk.1.attn_v.weight' in the {message}"), ("wombat", "'wombat'")):
        path = write_gguf(tmp_path / "model.gguf", original[1] | {"general.architecture": architecture}, original[2])
        data, name = bytearray(path.read_bytes()), b"blk.1.attn_v.weight"
        struct.pack_into("<I", data, data.index(name) + len(name) + 4 + 2 * 8, number)
        path.write_bytes(data)
        with refuses(expected):
            mlxmoe.load(path)


def test_a_second_scale_is_not_ignored(original, tmp_path):
    scale = {"blk.0.ffn_up_exps.scale": (np.ones(8, np.float32), gguf.GGMLQuantizationType.F32)}
    with refuses("Q8_0 weights with a second scale, blk.0.ffn_up_exps.scale"):
        mlxmoe.load(write_gguf(tmp_path / "model.gguf", original[1], original[2] | scale))


def test_a_files_chat_template_runs_sandboxed(original, tmp_path):
    template = "{{ cycler.__init__.__globals__.os.system('touch " + str(tmp_path / "escaped") + "') }}"
    path = write_gguf(tmp_path / "model.gguf", original[1] | {"tokenizer.chat_template": template}, original[2])
    with refuses("unsafe"):
        mlxmoe.generate(path, "Hi")
    assert not (tmp_path / "escaped").exists()


def test_a_mutated_file_runs_or_is_refused(tmp_path):
    cases, results = fuzz.samples(tmp_path), []
    for seed in range(120):
        rng = random.Random(seed)
        (tmp_path / "mutant").write_bytes(fuzz.mutated(rng, *rng.choice(cases)))
        results.append(fuzz.runs(tmp_path / "mutant"))
    assert 0 < sum(results) < 60
