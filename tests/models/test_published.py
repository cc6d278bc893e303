"""Every current family, from files laid out as the published ones are, gives transformers' logits."""

import pytest

import mlxmoe
from tests.support import tiny
from tests.support.published import FAMILIES

pytestmark = pytest.mark.torch

INEXACT = ("qwen3-next", "qwen3.5", "gpt-oss")
UNKNOWN = ("qwen3.8-flash", "qwen4", "glm5.2", "glm5.3-flash", "deepseek-v4")


@pytest.mark.parametrize("family", [family for family in FAMILIES if family not in INEXACT + UNKNOWN])
def test_original(tmp_path, family):
    from tests.support.published_files import Published

    folder, expected = Published(tmp_path, family).original()
    with mlxmoe.load(folder, dtype="float32") as model:
        tiny.assert_close(tiny.logits_of(model), expected, 1e-3)
