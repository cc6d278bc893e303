"""Makes a model's code build the graph that it would on a CPU, where norms and RoPE are made of plain primitives.

`mx.stream(mx.cpu)` would do that too, but it changes every thread's default device, and other models may be running.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import mlx.core as mx

FUSED_ON_METAL = ("layer_norm", "rms_norm", "rope", "scaled_dot_product_attention")

_lock = threading.RLock()


@contextmanager
def as_on_a_cpu() -> Iterator[None]:
    """For this thread. Other threads' calls go on to MLX's own functions."""
    with _lock:
        stand_ins: list[tuple[Any, str, Callable[..., Any]]] = [
            (mx, "default_device", lambda: mx.Device(mx.cpu)),
            (mx.metal, "is_available", lambda: False),
            *[(mx.fast, name, partial(getattr(mx.fast, name), stream=mx.cpu)) for name in FUSED_ON_METAL],
        ]
        originals = [(owner, name, getattr(owner, name)) for owner, name, _ in stand_ins]
        for owner, name, stand_in in stand_ins:
            setattr(owner, name, partial(_by_thread, threading.get_ident(), stand_in, getattr(owner, name)))
        try:
            yield
        finally:
            for owner, name, original in originals:
                setattr(owner, name, original)


def _by_thread(
    thread: int, stand_in: Callable[..., Any], original: Callable[..., Any], /, *arguments: Any, **options: Any
) -> Any:
    function = stand_in if threading.get_ident() == thread else original
    return function(*arguments, **options)
