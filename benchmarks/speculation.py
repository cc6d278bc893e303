"""Times greedy replies with and without speculation, in turn: one that mostly copies its prompt, and one that does not.

The argument is a JSON object of `load` options, with "model" among them. Run it on an idle machine.
"""

import argparse
import json

import mlxmoe
from benchmarks.comparison import Comparison
from mlxmoe.bench.texts import PROMPTS

FILE = '''\
"""Keeps track of the books that a small library has lent."""

from dataclasses import dataclass
from datetime import date, timedelta

LOAN_DAYS = 14
FINE_PER_DAY = 0.25


@dataclass
class Loan:
    title: str
    borrower: str
    due: date


class Library:
    def __init__(self, titles):
        self.on_shelf = set(titles)
        self.loans = {}

    def lend(self, title, borrower, today):
        if title not in self.on_shelf:
            raise KeyError(f"{title} is not on the shelf")
        self.on_shelf.remove(title)
        due = today + timedelta(days=LOAN_DAYS)
        self.loans[title] = Loan(title, borrower, due)
        return due

    def take_back(self, title, today):
        loan = self.loans.pop(title)
        self.on_shelf.add(title)
        days_late = (today - loan.due).days
        return max(0, days_late) * FINE_PER_DAY

    def overdue(self, today):
        return [loan for loan in self.loans.values() if loan.due < today]

    def borrowers(self):
        return sorted({loan.borrower for loan in self.loans.values()})
'''
TASKS = {
    "rewrite": f"Change LOAN_DAYS to 21 in this file. Reply with only the whole file.\n\n```python\n{FILE}```",
    "story": PROMPTS["story"],
}


def measure(model: mlxmoe.Model, task: str, max_tokens: int, rounds: int) -> Comparison:
    """The decode speed with speculation, beside that without."""
    comparison = Comparison()
    for _ in range(rounds):
        (plain,) = mlxmoe.batch_generate(model, [TASKS[task]], max_tokens=max_tokens, speculate=False, details=True)
        (fast,) = mlxmoe.batch_generate(model, [TASKS[task]], max_tokens=max_tokens, details=True)
        assert plain.tokens == fast.tokens, "speculation changed a reply"
        comparison.add(fast.stats.decode_tok_s, plain.stats.decode_tok_s)
    return comparison


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("options", type=json.loads)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--max-tokens", type=int, default=400)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    given = parser.parse_args()
    options = {"warm_start": False} | given.options
    with mlxmoe.load(options.pop("model"), **options) as model:
        for task in given.tasks:
            comparison = measure(model, task, given.max_tokens, given.rounds)
            stats = model.stats()
            print(f"{task:8} {comparison}; {stats.accepted_tokens} of {stats.drafted_tokens} guesses right", flush=True)


if __name__ == "__main__":
    main()
