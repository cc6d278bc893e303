"""Show what this machine has, and test each kernel and placement on it against the reference."""

import argparse
import json
import platform
import sys
from dataclasses import asdict
from importlib.metadata import version

import mlxmoe
from mlxmoe import macos
from mlxmoe.sizes import format_size


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none of its own."""


def run(arguments: argparse.Namespace) -> int:
    _check_mac()
    from mlxmoe.cli import selftest
    from mlxmoe.decoders.fused.verdicts import all_verdicts

    facts = _facts()
    decode_steps = [f"{verdict.model}: {verdict.summary}" for verdict in all_verdicts()]
    if not arguments.json:
        for label, value in facts.items():
            print(f"{label.replace('_', ' '):17} {value}")
        for line in decode_steps:
            print(f"{'decode step':17} {line}")
        print()
    results = []
    for result in selftest.run_all():
        results.append(result)
        if not arguments.json:
            print(f"{'ok  ' if result.passed else 'FAIL'}  {result.name:62} {result.detail}", flush=True)
    failed = sum(not result.passed for result in results)
    if arguments.json:
        checks = [asdict(result) for result in results]
        print(json.dumps(facts | {"decode_steps": decode_steps, "ok": not failed, "checks": checks}))
    elif not failed:
        print(f"\nAll {len(results)} checks passed.")
    if failed:
        raise mlxmoe.Error(f"{failed} of {len(results)} checks failed, so answers may be wrong. Please report them.")
    return 0


def _check_mac() -> None:
    """These would stop MLX from being imported at all."""
    if sys.platform == "darwin":
        if macos.sysctl_number("sysctl.proc_translated"):
            raise mlxmoe.Error("This is an x86 Python running under Rosetta. Install mlxmoe with an arm64 Python.")
        if int(platform.mac_ver()[0].split(".")[0]) < 14:
            raise mlxmoe.Error("MLX needs macOS 14 or later. Update it in System Settings.")


def _facts() -> dict[str, str]:
    import mlx.core as mx

    from mlxmoe import machine
    from mlxmoe.kernels import native
    from mlxmoe.kernels.exl3 import Exl3
    from mlxmoe.kernels.metal import check as metal

    no_exl3 = metal.problem([Exl3.of(8, "mul1")], "float16")
    problem = native.problem()
    if problem is None:
        from mlxmoe.kernels.native.processor import instruction_sets
    backends = ["mlx"] if problem else ["mlx (default)", "native"] if machine.has_gpu() else ["native (default)", "mlx"]
    packages = ", ".join(f"{name} {version(name)}" for name in ("mlx", "mlx-lm"))
    return {
        "versions": f"mlxmoe {mlxmoe.__version__}, {packages}, Python {platform.python_version()}",
        "system": platform.platform(terse=True),
        "device": f"{mx.device_info().get('device_name', 'unknown')}, {'GPU' if machine.has_gpu() else 'no GPU'}",
        "cores": str(machine.usable_cores()),
        "memory": f"{format_size(machine.available_memory(for_gpu=True))} available",
        "memory_pressure": machine.memory_pressure().name.lower(),
        "back_ends": ", ".join(backends),
        "instruction_set": problem or instruction_sets()[0],
        "exl3_on_mlx": f"converted, as its Metal kernel {no_exl3}" if no_exl3 else "as stored, by its Metal kernel",
    }
