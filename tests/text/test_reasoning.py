import random
from itertools import pairwise

import pytest

import mlxmoe
from mlxmoe.text.reasoning import ReasoningSplitter
from tests.support.scripted import write_scripted_model

HARMONY = "<|channel|>analysis<|message|>Hmm.<|end|><|start|>assistant<|channel|>final<|message|>Yes <|end|>."


def gather(parts):
    reasoning = answer = ""
    for part in parts:
        if part.answer_was_reasoning:
            reasoning, answer = answer, ""
        reasoning, answer = reasoning + part.reasoning, answer + part.answer
    return reasoning, answer


@pytest.mark.parametrize(
    ("prompt_ending", "reply", "expected"),
    [
        ("", "\n<think>\nHmm.\n</think>\n\nYes.", ("Hmm.\n", "Yes.")),
        ("<think>\n", "Hmm.</think> Yes.", ("Hmm.", "Yes.")),
        ("", "Hmm.</think>Yes </think>.", ("Hmm.", "Yes </think>.")),
        ("", HARMONY, ("Hmm.", "Yes <|end|>.")),
        ("", "<|channel|>final<|message|>Yes.", ("", "Yes.")),
        ("", "<think>cut short </thi", ("cut short </thi", "")),
        ("", " Write <think> or Vec<T> <", ("", " Write <think> or Vec<T> <")),
        ("", "<thi", ("", "<thi")),
        ("<think>\n\n</think>\n\n", "Close it with </think>.", ("", "Close it with </think>.")),
    ],
)
def test_however_the_reply_is_cut(prompt_ending, reply, expected):
    rng = random.Random(0)
    for _ in range(50):
        cuts = [0, *sorted(rng.sample(range(1, len(reply)), rng.randrange(len(reply)))), len(reply)]
        splitter = ReasoningSplitter(prompt_ending)
        parts = [splitter.add(reply[a:b], b == len(reply)) for a, b in pairwise(cuts)]
        assert gather(parts) == expected


@pytest.mark.parametrize("opening", ["", "<think>"])
def test_a_real_reply_with_only_a_closing_tag(tmp_path, opening):
    folder = write_scripted_model(tmp_path, ["Let me see.", "</thi", "nk>", "Forty-two."])
    chunks = list(mlxmoe.stream_generate(folder, "Well?", template_args={"opening": opening}))
    assert gather(chunks) == ("Let me see.", "Forty-two.")
    assert "".join(chunk.text for chunk in chunks) == "Let me see.</think>Forty-two."
    assert any(chunk.answer_was_reasoning for chunk in chunks) == (not opening)
