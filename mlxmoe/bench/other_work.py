"""Measures how much of the processor other programs used during a benchmark."""

import os
import time

import psutil

BUSY_CORES = 0.5  # on average; an idle desktop stays well below it


class OtherWork:
    """It counts from when it is made."""

    def __init__(self) -> None:
        self._started = time.monotonic()
        self._seconds_before = _others_seconds()

    def cores(self) -> float:
        """The cores that other programs have kept busy, on average. Our child processes must have ended."""
        return max(0, _others_seconds() - self._seconds_before) / (time.monotonic() - self._started)


def _others_seconds() -> float:
    """Time in the kernel is left out, since much of it is spent on our own reads."""
    everyone = psutil.cpu_times()
    ours = os.times()
    stolen: float = getattr(everyone, "steal", 0)  # by the host of a virtual machine
    return everyone.user + everyone.nice + stolen - ours.user - ours.children_user
