"""Files from llama.cpp's own converter and quantizer."""

import json
import shutil

import numpy as np
import pytest

import mlxmoe
from tests.support import layouts, llama_cpp, tiny
from tests.support.gguf_files import dequantized_copy
from tests.support.real import GRANITE, REFERENCES, SMOLLM, check_references, peak_of, perplexity
from tests.support.running import BACKENDS

LLAMA3_ROPE = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
# Name: family, transformers' class, changes to the config.
ARCHITECTURES = {
    "llama3": ("llama", "Llama", {"rope_scaling": LLAMA3_ROPE | {"original_max_position_embeddings": 64}}),
    "mistral": ("llama", "Mistral", {"tie_word_embeddings": False, "head_dim": 32}),
    "mixtral": ("mixtral", "Mixtral", {}),
    "olmoe": ("olmoe", "Olmoe", {}),
    "granite": ("granite", "Granite", {"attention_bias": True}),
    "qwen2": ("qwen2", "Qwen2", {}),
    "qwen2moe": ("qwen2_moe", "Qwen2Moe", {}),
    "qwen3": ("qwen3", "Qwen3", {"rope_scaling": YARN, "head_dim": 32}),
    "qwen3moe": ("qwen3_moe", "Qwen3Moe", {}),
    "gpt-oss": ("gpt_oss", "GptOss", {"rope_scaling": YARN | {"truncate": True}}),  # all that mlx-lm has
}
QUANTIZATIONS = [
    pytest.param(
        source, kind, marks=pytest.mark.llama_cpp if source == SMOLLM and kind != "IQ4_XS" else pytest.mark.long
    )
    for source in (SMOLLM, GRANITE)
    for kind in ("Q4_0", "Q4_K_M", "Q5_K_M", "Q2_K", "IQ4_XS", "Q8_0")
]


@pytest.fixture(scope="module")
def tiny_files(tmp_path_factory):
    root, vocabulary = tmp_path_factory.mktemp("architectures"), llama_cpp.downloaded(SMOLLM)
    for name, (family, class_name, changes) in ARCHITECTURES.items():
        settings, relayout = tiny.mxfp4_experts if family == "gpt_oss" else None, layouts.ORIGINAL.get(family)
        changes = changes | {"vocab_size": 49152, "architectures": [f"{class_name}ForCausalLM"]}
        folder = tiny.write_model(root / name, family, settings, relayout=relayout, **changes)
        for file in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copyfile(vocabulary / file, folder / file)
        if not relayout:  # the converter would take a dense model's config at its word
            config = json.loads((folder / "config.json").read_text())
            (folder / "config.json").write_text(json.dumps({k: v for k, v in config.items() if "expert" not in k}))
    with llama_cpp.tiny_converter(root / "log") as convert:
        for name in ARCHITECTURES:
            convert(root / name, root / f"{name}.gguf", "smollm")
    return root


@pytest.mark.llama_cpp
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_each_architecture_against_its_original(tiny_files, name):
    expected = tiny.reference_logits(tiny_files / name)
    for backend in BACKENDS:
        for experts in ("mapped", "streamed"):
            with mlxmoe.load(tiny_files / f"{name}.gguf", backend=backend, experts=experts, dtype="float32") as model:
                logits = tiny.logits_of(model)
            if (name, backend) == ("gpt-oss", "mlx"):  # its MXFP4 experts need a copy, whose norms have 16 bits
                assert np.median(np.abs(logits - expected)) < 0.02
            else:
                tiny.assert_close(logits, expected)


@pytest.mark.llama_cpp
@pytest.mark.parametrize("source", [SMOLLM, GRANITE])
def test_unquantized_files_reproduce_the_references(shared_data, made, source):
    with mlxmoe.load(llama_cpp.real_gguf(source, "BF16", made), dtype="float32") as model:
        check_references(model, shared_data / REFERENCES[source])


@pytest.mark.parametrize(("source", "kind"), QUANTIZATIONS)
def test_quantized_perplexity_is_that_of_the_file_dequantized(shared_data, made, tmp_path, source, kind):
    tokens = json.loads((shared_data / REFERENCES[source]).read_text("utf-8"))["scored"]["tokens"]
    path, results = llama_cpp.real_gguf(source, kind, made), []
    with mlxmoe.load(dequantized_copy(path, tmp_path / "plain.gguf"), dtype="float32") as model:
        expected = perplexity(model, tokens)
    (tmp_path / "plain.gguf").unlink()
    for placement in ({"experts": "mapped"}, {"cache": "200MB"}):
        with mlxmoe.load(path, **placement) as model:
            results.append(perplexity(model, tokens))
    print(f"{path.name}: {results} against {expected:.4f}")
    assert results == pytest.approx([expected] * 2, rel=0.01)


@pytest.mark.llama_cpp
def test_a_mapped_file_takes_little_more_than_its_size(made):
    path = llama_cpp.real_gguf(GRANITE, "Q4_0", made)
    result, peak = peak_of(
        "generate", "--model", path, "--backend", "native", "-p", "The quick brown fox. " * 100, "-m", 8
    )
    assert result["stats"]["placement"] == "mapped"
    assert peak < path.stat().st_size + result["stats"]["kv_bytes"] + 500e6
