"""No adapter is applied, and none is passed over in silence."""

import mlx.core as mx
import pytest

import mlxmoe
from tests.support.hub import REPO

PEFT = ["adapter_config.json", "adapter_model.safetensors"]
LAYOUTS = {
    "PEFT": PEFT,
    "mlx-lm": ["adapter_config.json", "adapters.safetensors", "0000100_adapters.safetensors"],
    "in a folder": ["adapters/adapter_config.json", "adapters/adapters.safetensors"],
    "without a config": ["adapters.safetensors"],
}


def add_adapter(folder, names):
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        if name.endswith(".json"):
            (folder / name).write_text('{"r": 4}')
        else:
            mx.save_safetensors(str(folder / name), {"model.layers.1.self_attn.v_proj.lora_a": mx.ones((64, 4))})


def is_told(source, **options):
    reports = []
    mlxmoe.load(source, on_progress=reports.append, **options).close()
    return any(report.stage == "warning" and "NOT APPLYING THE ADAPTER" in report.message for report in reports)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_in_a_folder_and_on_the_hub(hub, layout):
    assert not is_told(hub.folder)
    add_adapter(hub.folder, LAYOUTS[layout])
    assert is_told(hub.folder)
    assert is_told(REPO)
    hub.stop()
    assert is_told(REPO)


def test_converted_copies_remember_it(run, hub, tmp_path):
    add_adapter(hub.folder, PEFT)
    assert "ADAPTER" in run("pull", REPO)[2]
    assert "ADAPTER" in run("convert", REPO, tmp_path / "out")[2]
    assert is_told(tmp_path / "out")
    assert is_told(REPO, bits=4)
    assert run("rm", REPO, "--yes")[0] == 0
    assert is_told(REPO, bits=4)


@pytest.mark.parametrize("absent", [["model.safetensors"], ["model.safetensors", "config.json"]])
def test_an_adapter_alone_is_called_one(run, hub, absent):
    add_adapter(hub.folder, PEFT)
    for name in absent:
        (hub.folder / name).unlink()
    assert "is a LoRA adapter" in run("info", hub.folder)[2]
    assert "is a LoRA adapter" in run("pull", REPO)[2]
