"""What a constraint costs decoding: the same model, in turn with none, with a JSON schema and with a strict tool.

python benchmarks/constrained_speed.py [MODEL]
"""

import statistics
import sys

import mlxmoe
from mlxmoe.cli.flags import DEFAULT_MODEL, DEFAULT_WIDTHS

ROUNDS, TOKENS = 7, 48
STORY = {"type": "object", "properties": {"story": {"type": "string"}}, "required": ["story"]}
PROMPT = "Write a long story about a lighthouse."


def tools(strict: bool) -> list[dict[str, object]]:
    return [{"type": "function", "function": {"name": "save", "parameters": STORY, "strict": strict}}]


# Each beside a reply to the same prompt, since a longer one slows decoding by itself.
PAIRS = {
    "json_schema": ({}, {"json_schema": STORY}),
    "strict tool": ({"tools": tools(False)}, {"tools": tools(True)}),
}


def main() -> None:
    source, widths = (sys.argv[1], {}) if sys.argv[1:] else (DEFAULT_MODEL, DEFAULT_WIDTHS)
    with mlxmoe.load(source, **widths) as model:

        def speed(options: dict[str, object]) -> float:
            *_, last = mlxmoe.stream_generate(model, PROMPT, max_tokens=TOKENS, speculate=False, **options)
            assert last.finish_reason == "length"
            return last.stats.decode_tok_s

        for name, pair in PAIRS.items():
            rounds = [tuple(map(speed, pair)) for _ in range(ROUNDS)]
            free, ratios = statistics.median(each[0] for each in rounds), sorted(b / a for a, b in rounds)
            print(f"{name}: {statistics.median(ratios):.3f} ({ratios[0]:.3f} to {ratios[-1]:.3f}) of {free:.1f} tok/s")


if __name__ == "__main__":
    main()
