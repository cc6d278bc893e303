"""Changes to a model's folder."""

import json

import mlx.core as mx


def edit_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({k: v for k, v in config.items() if v is not ...}))


def edit_header(folder, change):
    data = (folder / "model.safetensors").read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:end])
    change(header)
    text = json.dumps(header).encode()
    (folder / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + data[end:])


def shard(folder, index=True):
    weights = mx.load(str(folder / "model.safetensors"))
    places = {name: f"model-0000{1 + n % 3}-of-00003.safetensors" for n, name in enumerate(weights)}
    for file in set(places.values()):
        mx.save_safetensors(str(folder / file), {name: weights[name] for name in weights if places[name] == file})
    (folder / "model.safetensors").unlink()
    if index:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))


def weights_file(content):
    return lambda folder: (folder / "model.safetensors").write_bytes(content)


def entry(**changes):
    return lambda folder: edit_header(folder, lambda header: header["lm_head.weight"].update(changes))


def config(**changes):
    return lambda folder: edit_config(folder, **changes)
