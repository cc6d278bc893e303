"""Speeds that were timed in turn with a baseline, so that the machine's noise fell on both alike."""

from dataclasses import dataclass, field
from statistics import median


@dataclass
class Comparison:
    speeds: list[float] = field(default_factory=list)  # tokens a second, in each round
    baselines: list[float] = field(default_factory=list)

    def add(self, speed: float, baseline: float) -> None:
        self.speeds.append(speed)
        self.baselines.append(baseline)

    def cells(self) -> list[str]:
        """The median speed, the median baseline, and the median of the rounds' ratios with their range."""
        ratios = [speed / baseline for speed, baseline in zip(self.speeds, self.baselines, strict=True)]
        spread = f" ({min(ratios):.2f}-{max(ratios):.2f})" if len(ratios) > 1 else ""
        return [f"{median(self.speeds):.1f}", f"{median(self.baselines):.1f}", f"**{median(ratios):.2f}**{spread}"]

    def __str__(self) -> str:
        speed, baseline, ratio = self.cells()
        return f"{speed} tok/s beside {baseline}, {ratio.replace('*', '')}"
