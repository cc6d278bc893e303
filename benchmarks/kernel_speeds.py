"""Times each encoding's multiplication on one thread, in every vector instruction set that this processor has.

The weights stay in the processor's cache, so this shows arithmetic and stalls rather than memory. A wider instruction
set that is slower than a narrower one, or an encoding far behind its like, is a fault. Arguments choose encodings.
"""

import sys
import time

import numpy as np

from mlxmoe.kernels.native.processor import Matrices, Processor, instruction_sets
from mlxmoe.kernels.samples import EXL3_ENCODINGS, NATIVE_ENCODINGS, Sample

ROWS, COLUMNS, TOKENS, ROUNDS = 1024, 1024, (1, 2, 3, 8, 128), 30


def main() -> None:
    rng = np.random.default_rng(0)
    processors = {name: Processor(1, False, name) for name in instruction_sets() if name != "portable"}
    print(f"{'GMAC/s, for tokens':40}", *(f"{f'{name} {count}':>10}" for count in TOKENS for name in processors))
    for encoding in (*NATIVE_ENCODINGS, *EXL3_ENCODINGS):
        if sys.argv[1:] and not any(word in str(encoding) for word in sys.argv[1:]):
            continue
        sample = Sample.random(encoding, (1, ROWS, COLUMNS), rng)
        matrices, best = Matrices(encoding, sample.shape, [sample.on_host(0)]), {}
        for count in TOKENS:
            x = rng.standard_normal((count, COLUMNS), np.float32)
            for _ in range(ROUNDS):
                for name, processor in processors.items():
                    started = time.perf_counter()
                    processor.matmul(matrices, x)
                    speed = count * ROWS * COLUMNS / (time.perf_counter() - started) / 1e9
                    best[count, name] = max(speed, best.get((count, name), 0))
        print(f"{encoding!s:40}", *(f"{speed:10.1f}" for speed in best.values()))


if __name__ == "__main__":
    main()
