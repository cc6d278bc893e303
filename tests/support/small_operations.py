"""Functions of two arrays [3, 301] that between them use every small operation of a program."""

import mlx.core as mx
import mlx.nn as nn

TABLE = mx.arange(60.0).reshape(20, 3)
FUNCTIONS = {
    "arithmetic": lambda a, b: (a - b) * -a / (1 + b**2) + mx.abs(b) ** 1.5 + mx.sqrt(a * a) - mx.floor(b),
    "activations": lambda a, b: nn.gelu_approx(a) + nn.gelu(b) + nn.silu(9 * a) + nn.softplus(9 * b) + nn.relu2(a),
    "small tanh": lambda a, b: mx.tanh(a / 20) / (a / 20),
    "logarithms": lambda a, b: mx.log(a * a) + mx.log2(b * b) + mx.log10(a * a) + mx.expm1(b),
    "truth": lambda a, b: mx.where(((a > b) & (a <= 1)) | ~(b >= -1) | (a == b), a, (a != 0) + b.astype(mx.int32)),
    "norms": lambda a, b: mx.fast.rms_norm(a, b[0], 1e-5) + mx.fast.layer_norm(b, a[1], a[2], 1e-5),
    "reductions": lambda a, b: mx.softmax(a, axis=-1) + a.sum(0) + b.max(0) + a.T[::2].sum(1).max() + b.sum(),
    "rope": lambda a, b: mx.fast.rope(
        a[:, None].at[..., :6].multiply(3), 32, traditional=True, base=99, scale=1, offset=b.argmax()
    ),
    "strides": lambda a, b: mx.concatenate([a.T[1::3], mx.repeat(b, 2, axis=0).T[::5, 1:4]]).T.reshape(-1)[:-1] * 2,
    "many axes": lambda a, b: a[:, :32].reshape(3, 2, 2, 2, 2, 2).transpose(5, 3, 1, 4, 2, 0) + 1,
    "ties": lambda a, b: mx.argsort(mx.floor(a), axis=-1) + mx.argsort(b, axis=0) + mx.argmin(a, axis=0),
    "choices": lambda a, b: mx.take_along_axis(b, mx.argsort(a)[:, :4], axis=1) + mx.sort(mx.topk(a, 4)),
    "indices": lambda a, b: mx.put_along_axis(a, mx.argsort(b)[:, :3], TABLE[-3], axis=1),
    "rows": lambda a, b: TABLE[(a[0] * 2).astype(mx.int32)] @ b,
}
