"""Folders as they really are: with what publishers, macOS and other programs leave in them."""

import json
import shutil

import mlx.core as mx
import pytest
from huggingface_hub import constants
from mlxmoe_chat.chats import Chat, saved_chats

import mlxmoe
from mlxmoe.formats.gguf import variants
from mlxmoe.hub.source import locate
from tests.support import tiny
from tests.support.edits import edit_config, edit_header, shard
from tests.support.gguf_files import tiny_gguf, write_gguf
from tests.support.hub import REPO
from tests.support.running import refuses

APPLE_DOUBLE = bytes.fromhex("0005160700020000") + b"Mac OS X".ljust(16) + bytes(4072)


def litter(folder):
    """As after Finder has copied it to a disk that is not Apple's."""
    for path in [folder, *folder.rglob("*")]:
        path.with_name(f"._{path.name}").write_bytes(APPLE_DOUBLE)
        if path.is_dir():
            (path / ".DS_Store").write_bytes(b"\0\0\0\1Bud1\xff")


@pytest.fixture(scope="module")
def contents(tmp_path_factory):
    return tiny_gguf(tmp_path_factory.mktemp("original"))


@pytest.fixture
def listed(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("OLLAMA_MODELS", raising=False)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub cache"))
    return lambda: [model.name for model in mlxmoe.list_models()]


@pytest.mark.parametrize(
    ("wanted", "model", "others"),
    [
        (
            None,
            "a-Q8_0.gguf",
            ["mtp-a-Q4_K_M.gguf", "eagle3-a.gguf", "dflash-a.gguf", "mmproj-a.gguf", "a.imatrix.gguf"],
        ),
        ("Q8_0", "a-Q8_0.gguf", ["mtp-a-Q8_0.gguf", "._a-Q8_0.gguf", "__MACOSX/a-Q8_0.gguf", "MTP/a-Q8_0-MTP.gguf"]),
        (None, "a.gguf", ["a copy.gguf", "a 2.gguf", "a (1).gguf", "a.gguf.part", ".a.gguf.icloud", "imatrix.gguf"]),
        (None, "a (1).gguf", []),
        (None, "a-MTP-Q4_K_M.gguf", ["a-MTP-Q8_0.gguf", "a-BF16.gguf"]),
        (None, "a-Q4_K_M.gguf", ["a-UD-Q4_K_M.gguf", "a-Q8_0.gguf"]),
        ("q4_k_m", "Q4_K_M/cloud-Q4_K_M.gguf", ["UD-Q4_K_M/cloud-UD-Q4_K_M.gguf"]),
        ("UD-Q4_K_M", "a-UD-Q4_K_M.gguf", ["a-Q4_K_M.gguf"]),
        ("Q4_K_M", "a-UD-Q4_K_M.gguf", ["a-UD-Q8_K_XL.gguf"]),
        ("IQ2_XXS", "a-IQ2_XXS-imatrix.gguf", ["a-Q4_K-imatrix.gguf"]),
    ],
)
def test_the_model_among_gguf_files(wanted, model, others):
    assert variants.choose("here", [*others, model], wanted) == [model]


@pytest.mark.parametrize("inner", ["", "UD-Q8_0"])
def test_a_gguf_model_in_a_littered_folder(tmp_path, contents, inner):
    folder = tmp_path / "model"
    write_gguf(folder / inner / "tiny-UD-Q8_0.gguf", *contents, split_max_tensors=20)
    (folder / "config.json").write_text("{}")
    (folder / "unpacked.gguf").mkdir()
    for name in ("mtp-tiny-Q8_0.gguf", "mmproj-F16.gguf", "mtp.safetensors"):
        (folder / name).write_bytes(b"never opened")
    litter(folder)
    assert len(mlxmoe.describe(folder).files) == 2
    with refuses(r"only macOS's metadata. Give .*/mmproj-F16.gguf"):
        mlxmoe.load(folder / "._mmproj-F16.gguf")


def test_a_safetensors_model_in_a_littered_folder_keeps_its_converted_copy(folder):
    shard(folder, index=False)
    mlxmoe.load(folder, bits=8).close()
    litter(folder)
    reports = []
    mlxmoe.load(folder, bits=8, on_progress=reports.append).close()
    assert "convert" not in {report.stage for report in reports}
    shutil.copy(folder / "model-00001-of-00003.safetensors", folder / "model-00001-of-00003 2.safetensors")
    mx.save_safetensors(str(folder / "model-mtp.safetensors"), {"mtp.fc.weight": mx.ones((4, 4))})
    assert len(mlxmoe.describe(folder).files) == 3


def test_litter_among_the_chats_is_not_a_damaged_chat(home):
    Chat(name="Trip").save()
    litter(home / "chats")
    chats, problems = saved_chats()
    assert ([chat.name for chat in chats], problems) == (["Trip"], [])


def test_a_draft_head_is_called_one(tmp_path, folder, contents):
    metadata, tensors = contents
    head = {name: tensor for name, tensor in tensors.items() if not name.startswith("blk.0.")}
    write_gguf(tmp_path / "mtp-tiny.gguf", metadata, head)
    edit_config(folder, architectures=["Eagle3LlamaForCausalLM"])
    for source in (tmp_path / "mtp-tiny.gguf", folder):
        with refuses("is a draft head for speculative decoding, not a model"):
            mlxmoe.load(source)


@pytest.mark.parametrize("shift", [0, 4])
def test_a_tensor_on_top_of_another_is_refused(folder, shift):
    def move(header):
        offsets = header["model.layers.0.self_attn.k_proj.weight"]["data_offsets"]
        header["model.layers.1.self_attn.v_proj.weight"]["data_offsets"] = [offset + shift for offset in offsets]

    edit_header(folder, move)
    with refuses("overlaps another tensor"):
        mlxmoe.load(folder)


def test_copies_of_the_hub_cache(hub, tmp_path, listed):
    snapshot = locate(REPO, lambda _: None)
    whole = shutil.copytree(snapshot.parents[1], tmp_path / "disk/whole", symlinks=True)
    assert mlxmoe.describe(whole).experts == 8
    with refuses("config.json is a link to .*blobs.*cp -RL"):
        mlxmoe.load(shutil.copytree(snapshot, tmp_path / "disk/links", symlinks=True))
    litter(snapshot.parents[2])
    assert listed() == [REPO]


def test_lm_studios_folders(tmp_path, olmoe, contents, listed):
    moved, elsewhere = tmp_path / "moved", tmp_path / "disk/models"
    shutil.copytree(olmoe, moved / "models/maker/mlx")
    edit_config(shutil.copytree(olmoe, moved / "models/maker/draft"), architectures=["LlamaForCausalLMEagle3"])
    for name in ("gguf/a-Q8_0.gguf", "gguf/mtp-a-Q8_0.gguf", "gguf/Q4_0/a-Q4_0.gguf"):
        write_gguf(elsewhere / "maker" / name, *contents)
    assert listed() == []
    (tmp_path / ".lmstudio-home-pointer").write_text(f"{moved}\n")
    (moved / "settings.json").write_text(json.dumps({"downloadsFolder": "~/disk/models"}))
    (tmp_path / ".lmstudio").mkdir()
    (tmp_path / ".lmstudio/settings.json").write_text("{,")
    (tmp_path / ".lmstudio/models").symlink_to(moved / "models")
    litter(elsewhere)
    assert listed() == ["maker/mlx", "maker/gguf/a-Q8_0.gguf", "maker/gguf/Q4_0/a-Q4_0.gguf"]


def test_ollamas_store(tmp_path, contents, listed):
    root = tmp_path / ".ollama/models"
    blob = write_gguf(root / "blobs/sha256-b", *contents)
    tags = root / "manifests/registry.ollama.ai/library/tiny"
    tags.mkdir(parents=True)
    for tag, kinds in {"latest": ["projector", "model"], "mlx": ["json", "tensor"], "gone": ["model"]}.items():
        layers = [
            {"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}"}
            for kind, digest in zip(kinds, "ab", strict=False)
        ]
        (tags / tag).write_text(json.dumps({"layers": layers}))
    litter(root)
    assert listed() == ["tiny:latest"]
    assert mlxmoe.describe(tags / "latest").files == [str(blob)]
    with refuses("tiny:mlx is in Ollama's MLX format"):
        mlxmoe.load(tags / "mlx")
    with refuses("sha256-a is missing. Run `ollama pull tiny:gone`"):
        mlxmoe.load(tags / "gone")


@pytest.mark.parametrize(
    ("stated", "expected", "dropped"),
    [
        ({"top_k": 20.0, "top_p": "0.9", "min_p": None}, {"temperature": 0.7, "top_k": 20, "top_p": 0.9}, []),
        ({"top_k": -1.0, "temperature": 1, "do_sample": "True"}, {"temperature": 1}, []),
        ({"do_sample": "false", "temperature": 0.6}, {"temperature": 0}, []),
        ({"top_k": 2.5, "top_p": 95, "min_p": 0.1}, {"temperature": 0.7, "min_p": 0.1}, ["top_p", "top_k"]),
        ({"temperature": float("nan"), "top_k": True}, {"temperature": 0.7}, ["temperature", "top_k"]),
        ({"repetition_penalty": 0, "do_sample": []}, {"temperature": 0.7}, ["do_sample", "repetition_penalty"]),
        ({"eos_token_id": ["</s>", 10**30], "top_k": [1]}, {"temperature": 0.7}, ["eos_token_id"] * 2 + ["top_k"]),
    ],
)
def test_odd_values_in_the_generation_config(folder, stated, expected, dropped):
    (folder / "generation_config.json").write_text(json.dumps(stated))
    reports = []
    with mlxmoe.load(folder, on_progress=reports.append) as model:
        assert model.sampling == expected
        mlxmoe.generate(model, "Hi", max_tokens=2, **model.sampling)
    assert [report.message.split()[1] for report in reports if report.stage == "warning"] == dropped


def test_end_tokens_may_be_written_as_floats_or_text(folder):
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [7.0, "8", -1]}))
    assert mlxmoe.load_tokenizer(folder).eos_token_ids == {7, 8, tiny.EOS, tiny.END_OF_TURN}
