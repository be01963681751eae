"""Timing contenders in turns, so that a machine's changes of pace hit them alike."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any


def seconds(work: Callable[[], Any]) -> tuple[float, Any]:
    began = time.perf_counter()
    result = work()
    return time.perf_counter() - began, result


def race(title: str, contenders: Mapping[str, Callable[[], float]], rounds: int) -> None:
    """Each contender does a round of work and returns how much. Ours comes first."""
    rates: dict[str, list[float]] = {name: [] for name in contenders}
    for work in contenders.values():  # Untimed: memory is slow the first time it is touched.
        work()
    for _ in range(rounds):
        for name, work in contenders.items():
            elapsed, amount = seconds(work)
            rates[name].append(amount / elapsed)
    ours = next(iter(rates.values()))
    print(f"{title}, median of {rounds} rounds")
    for name, theirs in rates.items():
        ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
        spread = f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"  {name:24}{statistics.median(theirs):10,.1f}", "" if theirs is ours else spread)
