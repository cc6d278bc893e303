"""Named prompt formats, and Jinja files."""

import json
import warnings

import pytest
from tokenizers import Tokenizer
from transformers import AutoTokenizer

import mlxmoe
from mlxmoe.options import PROMPT_FORMATS, GenerationOptions
from mlxmoe.text.prompt_formats import FORMATS
from mlxmoe.text.prompts import make_prompt
from tests.support import tiny
from tests.support.running import refuses
from tests.support.scripted import write_scripted_model

pytestmark = pytest.mark.filterwarnings("ignore:This model has no token for")

ROLES = {"S": "system", "U": "user", "A": "assistant", "V": "user"}
HEADER = "<|start_header_id|>{}<|end_header_id|>\n\n".format
# The first prompt, and what the next one has in place of its opening. The first are those of ExLlamaV3's examples,
# except that they drop Gemma's system message.
EXPECTED = {
    "llama": ("<s>[INST] <<SYS>>\nS\n<</SYS>>\n\nU [/INST]", " A </s><s>[INST] V [/INST]", ""),
    "llama3": (
        f"<|begin_of_text|>{HEADER('system')}S<|eot_id|>{HEADER('user')}U<|eot_id|>{HEADER('assistant')}",
        f"A<|eot_id|>{HEADER('user')}V<|eot_id|>{HEADER('assistant')}",
        "",
    ),
    "mistral": ("<s>[INST] S\n\nU[/INST]", " A</s>[INST] V[/INST]", ""),
    "granite": ("System:\nS\n\nQuestion:\nU\n\nAnswer:\n", "A\n\nQuestion:\nV\n\nAnswer:\n", ""),
    "chatml": (
        "<|im_start|>system\nS<|im_end|>\n<|im_start|>user\nU<|im_end|>\n<|im_start|>assistant\n",
        "A<|im_end|>\n<|im_start|>user\nV<|im_end|>\n<|im_start|>assistant\n",
        "",
    ),
    "gemma": (
        "<bos><start_of_turn>user\nS\n\nU<end_of_turn>\n<start_of_turn>model\n",
        "A<end_of_turn>\n<start_of_turn>user\nV<end_of_turn>\n<start_of_turn>model\n",
        "",
    ),
    "gemma4": (
        "<bos><|turn>system\nS<turn|>\n<|turn>user\nU<turn|>\n<|turn>model\n",
        "A<turn|>\n<|turn>user\nV<turn|>\n<|turn>model\n",
        "<|channel>thought\n<channel|>",
    ),
    "glmv": ("[gMASK]<sop><|system|>\nS<|user|>\nU<|assistant|>\n", "A<|user|>\nV<|assistant|>\n", "<think>"),
}
PLAIN = """\
{% for m in messages %}
  {% if m.role == 'system' %}{% continue %}{% endif %}
{{ m.role | title }}: {% generation %}{{ m.content }}{% endgeneration %}


{% endfor %}
{% if add_generation_prompt %}Ré{{ bos_token }}{{ extra | default('<é>') | tojson }}:{% endif %}
"""


@pytest.fixture(scope="module")
def tokenizer(olmoe):
    return mlxmoe.load_tokenizer(olmoe)


def conversation(letters):
    return [{"role": ROLES[letter], "content": letter} for letter in letters]


def prompt_of(tokenizer, messages, **options):
    return make_prompt(messages, GenerationOptions(**options), tokenizer, 400)


def rendered(tokenizer, messages, **options):
    return tokenizer.decode(prompt_of(tokenizer, messages, **options).tokens)


def make_special(folder, tokens):
    described = Tokenizer.from_file(str(folder / "tokenizer.json"))
    described.add_special_tokens(list(tokens))
    described.save(str(folder / "tokenizer.json"))


def test_every_list_of_names_agrees():
    assert tuple(FORMATS) == PROMPT_FORMATS == tuple(sorted(EXPECTED))


@pytest.mark.parametrize("name", FORMATS)
def test_whole_conversations(tokenizer, name):
    first, more, opening = EXPECTED[name]
    assert rendered(tokenizer, "U", system="S", prompt_format=name) == first + opening
    assert rendered(tokenizer, conversation("SUAV"), prompt_format=name) == first + more + opening
    assert "{0} {}" in rendered(tokenizer, "{0} {}", prompt_format=name)


def test_a_system_message_keeps_its_place(tokenizer):
    assert rendered(tokenizer, conversation("SAV"), prompt_format="mistral") == (
        "<s>[INST] S\n\n[/INST] A</s>[INST] V[/INST]"
    )
    assert rendered(tokenizer, conversation("US"), prompt_format="mistral") == "<s>[INST] U[/INST][INST] S\n\n[/INST]"
    assert rendered(tokenizer, conversation("SA"), prompt_format="granite") == "System:\nS\n\nAnswer:\nA\n\nAnswer:\n"


@pytest.mark.parametrize(("name", "addition"), [("chatml", "<think>\n\n</think>"), ("glmv", "</think>"), ("llama", "")])
def test_thinking_is_switched_off(tokenizer, name, addition):
    usual, on, off = (
        rendered(tokenizer, "U", prompt_format=name, template_args=arguments)
        for arguments in ({}, {"enable_thinking": True}, {"enable_thinking": False})
    )
    assert (on, off) == (usual, usual + addition)


def test_special_tokens_are_used_or_missed(folder, tokenizer):
    with pytest.warns(RuntimeWarning, match=r"no token for <\|im_start\|>, <\|im_end\|>"):
        prompt_of(tokenizer, "U", prompt_format="chatml")
    make_special(folder, [token for each in FORMATS.values() for token in each.special_tokens])
    complete = mlxmoe.load_tokenizer(folder)
    for name, chosen in FORMATS.items():
        with warnings.catch_warnings(action="error"):
            tokens = prompt_of(complete, conversation("SUAV"), prompt_format=name).tokens
        assert set(complete.convert_tokens_to_ids(chosen.special_tokens)) <= set(tokens)


@pytest.mark.parametrize(
    ("name", "stop"), [(name, stop) for name, each in FORMATS.items() for stop in each.stops if stop != "<|user|>"]
)
def test_a_stop_that_is_spelled_out(tmp_path, name, stop):
    folder = write_scripted_model(tmp_path, ["Yes." + stop[:3], stop[3:] + " and", " more."])
    chunks = list(mlxmoe.stream_generate(folder, "U", prompt_format=name))
    assert [(chunk.text, chunk.finish_reason) for chunk in chunks] == [("Yes.", None), ("", "stop")]


def test_a_stop_that_is_a_token(tmp_path):
    make_special(write_scripted_model(tmp_path, ["Yes.", "</answer>", " more."]), ["</answer>"])
    with mlxmoe.load(tmp_path) as model:
        assert mlxmoe.generate(model, "U") == "Yes.</answer> more."
        assert mlxmoe.generate(model, "U", prompt_format="glmv") == "Yes."
        assert "</answer>" not in mlxmoe.generate(model, "U", prompt_format="glmv", min_tokens=3, max_tokens=3)


def test_tools_need_a_template(tokenizer, tmp_path):
    calls = [{"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}]
    call, result = {"role": "assistant", "tool_calls": calls}, {"role": "tool", "content": "2", "tool_call_id": "7"}
    (path := tmp_path / "tools.jinja").write_text("{{ [tools, messages] | tojson }}")
    text = rendered(tokenizer, [call, result], prompt_format=path, template_args={"tools": [{"a": 1}]})
    assert json.loads(text) == [[{"a": 1}], [call | {"content": ""}, result]]
    for messages, arguments in (([call], {}), ([result], {}), ("U", {"tools": [{"a": 1}]})):
        with refuses("no place for"):
            rendered(tokenizer, messages, prompt_format="chatml", template_args=arguments)


@pytest.mark.parametrize(
    ("encoding", "line_end"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-32", "\r")]
)
def test_a_file_renders_as_in_transformers(olmoe, tokenizer, tmp_path, encoding, line_end):
    (path := tmp_path / "my format").write_bytes(PLAIN.replace("\n", line_end).encode(encoding))
    for given, arguments in ((path, {}), (str(path), {"extra": [1]})):
        expected = AutoTokenizer.from_pretrained(olmoe).apply_chat_template(
            conversation("UAV"), chat_template=PLAIN, add_generation_prompt=True, return_dict=False, **arguments
        )
        assert (
            prompt_of(tokenizer, conversation("UAV"), prompt_format=given, template_args=arguments).tokens == expected
        )


def test_a_file_says_what_ends_a_reply(tmp_path):
    folder = write_scripted_model(tmp_path / "model", ["Yes.\n", "\nUser", ": Why?", "<|done|>", " More."], None)
    make_special(folder, ["<|done|>"])
    path = tmp_path / "format.jinja"
    with mlxmoe.load(folder) as model:
        for template, reply in [
            (PLAIN, "Yes."),
            ("{% for m in messages %}{{ m.content }} <|done|>next{% endfor %}", "Yes.\n\nUser: Why?"),
            ("{{ messages[-1].content }}", "Yes.\n\nUser: Why?<|done|> More."),
        ]:
            path.write_text(template, "utf-8")
            assert mlxmoe.generate(model, "U", prompt_format=path) == reply


def test_a_name_wins_over_a_file_unless_it_is_a_path(tokenizer, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("mistral", "mine"):
        (tmp_path / name).write_text("{{ messages[0].content }}!")
    assert rendered(tokenizer, "U", prompt_format="mistral") == "<s>[INST] U[/INST]"
    assert {rendered(tokenizer, "U", prompt_format=given) for given in ("./mistral", "~/mistral", "mine")} == {"U!"}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jinja", b"", "never uses `messages`"),
        ("a.jinja", b"messages\n\n{% if %}", "a.jinja is not valid Jinja, at line 3"),
        ("a.jinja", b"{{ messages | nothing }}", "not valid Jinja, at line 1: No filter"),
        ("a.jinja", b"messages {{ raise_exception('no users') }}", "refused the conversation: no users"),
        ("a.jinja", b"{{ messages.__class__.__mro__ }}", "unsafe"),
        ("a.jinja", b"{{ messages.pop() }}", "unsafe"),
        ("a.jinja", b"messages {% include 'a.jinja' %}", "refused the conversation"),
        ("a.jinja", b"{# messages #}", "empty"),
        ("a.jinja", b"messages \xe9", "save it as UTF-8"),
        ("a.jinja", b"GGUF\3\0\0\0", "binary"),
        ("a.jinja", b"{\\rtf1 messages}", "rich text"),
        pytest.param("a.jinja", b"messages" * 200_000, "too large", id="large"),
        ("tokenizer_config.json", b'{"chat_template": "{{ messages }}"}', "it is JSON"),
    ],
)
def test_broken_files(tokenizer, tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with refuses(message):
        rendered(tokenizer, "U", prompt_format=tmp_path / name)


def test_unknown_formats_are_refused_before_any_work(tmp_path):
    for given, message in [
        ("morse", "must be chatml, .* or a Jinja file, not 'morse'"),
        ("", "must be chatml"),
        ("absent.jinja", "absent.jinja as the prompt_format: No such file"),
        ("a\0.jinja", "Cannot use"),
        (tmp_path, "not a file"),
        (3, "a format's name or a Jinja file's path"),
    ]:
        with refuses(message):
            mlxmoe.check_options(prompt_format=given)


def test_the_models_own_template_in_a_file_changes_nothing(model, tmp_path):
    (path := tmp_path / "own.jinja").write_text(tiny.TEMPLATE + "\n")
    assert mlxmoe.generate(model, "U", max_tokens=9, prompt_format=path) == mlxmoe.generate(model, "U", max_tokens=9)
