"""Whatever the tracer says lies on disk must be what MLX would have computed."""

import mlx.core as mx
import numpy as np
import pytest

from mlxmoe.formats.files import Files
from mlxmoe.formats.safetensors import read_header
from mlxmoe.formats.tensors import Stored
from mlxmoe.formats.tracing import TRACING_MX, Traced, untraced


def in_place_sum(a, b):
    a += 1
    return a


def in_place_write(a, b):
    a[0] = 0
    return a


ON_DISK = [
    lambda a, b: a,
    lambda a, b: a[1],
    lambda a, b: mx.concatenate([a, b]).swapaxes(-1, -2),
    lambda a, b: mx.contiguous(a[..., 1::2, :]),
    lambda a, b: a[..., ::2],
    lambda a, b: mx.split(a, 2, axis=-2)[1],
    lambda a, b: mx.split(a, [1], axis=0)[1],
    lambda a, b: mx.stack([b, a])[:, 1:3],
    lambda a, b: mx.stack([b[2], a[0]]).view(mx.uint8).flatten(-2),
    lambda a, b: mx.concatenate([a, b]).reshape(8, 3, -1),
]
COMPUTED = [
    in_place_sum,
    in_place_write,
    lambda a, b: a.swapaxes(0, 1),
    lambda a, b: a[::-1],
    lambda a, b: a[mx.array([1, 0])],
    lambda a, b: a[:, ::2].reshape(-1, 6),
    lambda a, b: mx.stack([a, b], axis=1),
    lambda a, b: mx.stack([a, b * 2]),
    lambda a, b: mx.concatenate([a, b])[::3],
    lambda a, b: mx.concatenate([a, b])[..., 1:, :, :],
    lambda a, b: a.astype(mx.float16),
]


@pytest.mark.parametrize("operation", ON_DISK + COMPUTED)
def test_tracing(tmp_path, monkeypatch, operation):
    path = tmp_path / "t.safetensors"
    mx.save_safetensors(str(path), {"a": mx.arange(192.0).reshape(4, 6, 8), "b": -mx.arange(192.0).reshape(4, 6, 8)})
    regions, lazy = read_header(path), mx.load(str(path))
    with monkeypatch.context() as patch:
        patch.setitem(globals(), "mx", TRACING_MX)
        result = untraced(operation(*(Traced(lazy[name], Stored((regions[name],))) for name in "ab")))
    assert isinstance(result, Stored) == (operation in ON_DISK)
    with Files([path]) as files:
        np.testing.assert_array_equal(files.load(result), operation(lazy["a"], lazy["b"]))
