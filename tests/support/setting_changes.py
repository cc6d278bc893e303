"""Other values for each setting of a config, chosen by its field in transformers' config class."""

from tests.support.config_classes import CONTEXT, LAYERS, WINDOW, own_fields

ABSENT = object()  # the key is left out of the file

# The tensors' shapes vouch for these.
SIZES = {
    "vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size", "n_embd", "n_layer",
    "n_head", "d_model", "n_layers", "num_layers", "moe_intermediate_size", "vocab_size_per_layer_input",
}  # fmt: skip
# Where a field's type does not suggest a value
CHOICES = {
    "hidden_act": ["gelu", "relu"],
    "hidden_activation": ["gelu", "silu"],
    "activation_function": ["gelu", "gelu_new", "relu"],
    "mlp_hidden_act": ["silu"],
    "mamba_hidden_act": ["relu"],
    "scoring_func": ["sigmoid", "softmax"],
    "topk_method": ["greedy", "group_limited_greedy"],
    "position_embedding_type": ["nope", None],
    "output_gate_type": ["sigmoid"],
    "use_bidirectional_attention": [True, "all"],
    "time_step_limit": [[0.05, 0.5]],
    "sliding_window": [WINDOW - 3],
    "mlp_only_layers": [[1]],
}
FOR_NONE = {"list[float": [[0.5] * LAYERS], "list": [], "bool": [True], "float": [0.5], "int": [WINDOW]}

ORIGINAL = dict(original_max_position_embeddings=CONTEXT // 2)
YARN = dict(rope_type="yarn", factor=4.0, **ORIGINAL)
ROPES = {
    "theta": dict(rope_theta=300.0),
    "part of a head": dict(partial_rotary_factor=0.75),
    "default": dict(rope_type="default"),
    "linear": dict(rope_type="linear", factor=2.0),
    "yarn": YARN,
    "yarn's ramp": YARN | dict(beta_fast=4.0, beta_slow=0.1, truncate=False),
    "yarn's attention factor": YARN | dict(attention_factor=1.5),
    "yarn's mscale": YARN | dict(mscale=2.0, mscale_all_dim=0.7),
    "llama3": dict(rope_type="llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **ORIGINAL),
    "dynamic": dict(rope_type="dynamic", factor=2.0),
    "proportional": dict(rope_type="proportional", factor=2.0),
}
NOT_ABOUT_SCALING = ("rope_theta", "partial_rotary_factor", "mrope", "llama_4")


def changes_of(config_class, settings):
    """Yields a title, and the keys to change in `settings`."""
    for field in own_fields(config_class):
        if field.name == "rope_parameters" or field.name in SIZES or field.name.endswith("token_id"):
            continue
        value = settings.get(field.name)
        for other in CHOICES.get(field.name) or _other_values(value, str(field.type)):
            yield f"{field.name}={other}", {field.name: other}
        if field.default != value:
            yield f"no {field.name}", {field.name: ABSENT}
    if "use_sliding_window" in settings:
        windowed = dict(use_sliding_window=True, sliding_window=WINDOW, max_window_layers=2, layer_types=ABSENT)
        yield "use_sliding_window", windowed
    if settings.get("rope_parameters"):
        yield from _rope_changes(settings["rope_parameters"])


def _other_values(value, annotation=""):
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, int):
        return [value // 2 if value > 2 else value + 1]
    if isinstance(value, float):
        return [0.05 if value < 1e-3 else value / 4 if value > 1 else value * 1.7]
    if isinstance(value, list) and value and all(isinstance(each, float) for each in value):
        return [[each * 0.6 + 0.1 * number for number, each in enumerate(value, 1)]]
    if isinstance(value, list) and value:
        return [value[1:] + value[:1], [value[0]] * len(value)]
    if isinstance(value, dict):
        return [value | {key: other} for key in value for other in _other_values(value[key])]
    if value is None:
        return next((values for kind, values in FOR_NONE.items() if kind in annotation), [])
    return []


def _rope_changes(given):
    kinds = [kind for kind, value in given.items() if isinstance(value, dict)]
    for title, rope in ROPES.items():
        if kinds:  # with settings for each kind of layer, transformers looks for `truncate` in the wrong place
            rope = {name: value for name, value in rope.items() if name != "truncate"}
            changed = given | {kind: _changed_rope(given[kind], rope) for kind in kinds}
        else:
            changed = _changed_rope(given, rope)
        yield f"RoPE: {title}", {"rope_parameters": changed}
    as_in_model_cards = {
        "rope_parameters": ABSENT,
        "rope_theta": 500.0,
        "rope_scaling": YARN | {name: value for name, value in given.items() if name.startswith(("mrope", "llama_4"))},
        "partial_rotary_factor": given.get("partial_rotary_factor", ABSENT),
    }
    yield "RoPE: rope_scaling", as_in_model_cards
    yield "RoPE: no settings", {"rope_parameters": ABSENT}


def _changed_rope(given, changes):
    if "rope_type" in changes:
        given = {name: value for name, value in given.items() if name.startswith(NOT_ABOUT_SCALING)}
    return given | changes
