"""Keeps the GPU busy while streamed decoding waits for the disk, since an idle one lowers its clock."""

import threading
import time

import mlx.core as mx

INTERVAL = 0.0005  # seconds between kernels
IDLE_AFTER = 1.0  # seconds; it costs power, so it stops when decoding does
SIDE = 256  # of the matrix that it squares


class KeepAwake:
    def __init__(self) -> None:
        self._until, self._is_closed = 0.0, False
        self._touched = threading.Event()
        self._thread: threading.Thread | None = None

    def touch(self) -> None:
        """Decoding is about to wait."""
        self._until = time.monotonic() + IDLE_AFTER
        self._touched.set()
        if self._thread is None:
            self._thread = threading.Thread(target=self._serve, name="mlxmoe-keep-awake", daemon=True)
            self._thread.start()

    def stop(self) -> None:
        self._until = 0.0

    def _serve(self) -> None:
        matrix = mx.ones((SIDE, SIDE))  # on this thread's own stream, so the model's work never queues behind it
        while self._touched.wait() and not self._is_closed:
            self._touched.clear()
            while time.monotonic() < self._until:
                mx.eval(matrix @ matrix)
                time.sleep(INTERVAL)
            if self._is_closed:
                break
        del matrix
        mx.clear_streams()

    def close(self) -> None:
        self._until, self._is_closed = 0.0, True
        self._touched.set()
        if self._thread:
            self._thread.join()
