"""Summarises a run. Failed requests are left out of every figure but the failures."""

from collections import Counter
from itertools import pairwise
from typing import Any

import numpy as np

from foveal.cli.bench.load import Outcome

_PERCENTILES = {"p50": 50, "p90": 90, "p99": 99, "max": 100}
_TITLES = {
    "first_token": "first token",
    "inter_token": "between chunks",
    "output_token": "per token",
}


def summarise(outcomes: list[Outcome], seconds: float) -> dict[str, Any]:
    whole = [outcome for outcome in outcomes if not outcome.failure]
    num_tokens = sum(map(_count_tokens, whole))
    return {
        "requests": len(outcomes),
        "failures": dict(Counter(o.failure for o in outcomes if o.failure).most_common()),
        "seconds": seconds,
        "first_token_seconds": _percentiles([time for o in whole for time in o.times[:1]]),
        "inter_token_seconds": _percentiles([b - a for o in whole for a, b in pairwise(o.times)]),
        "output_token_seconds": _percentiles(_list_seconds_per_token(whole)),
        "requests_per_second": len(whole) / seconds,
        "images_per_second": sum(outcome.num_images for outcome in whole) / seconds,
        "tokens_per_second": num_tokens / seconds,
    }


def _count_tokens(outcome: Outcome) -> int:
    """Returns the server's count. One that reports no usage is taken to send a token at a time."""
    return len(outcome.times) if outcome.num_tokens is None else outcome.num_tokens


def _list_seconds_per_token(outcomes: list[Outcome]) -> list[float]:
    """Returns each answer's mean time for a token after its first. A chunk may hold several."""
    means = []
    for outcome in outcomes:
        num_tokens = _count_tokens(outcome)
        if num_tokens > 1 and outcome.times:
            means.append((outcome.times[-1] - outcome.times[0]) / (num_tokens - 1))
    return means


def _percentiles(values: list[float]) -> dict[str, float] | None:
    if not values:
        return None
    return {name: float(np.percentile(values, rank)) for name, rank in _PERCENTILES.items()}


def as_text(summary: dict[str, Any]) -> str:
    failures = summary["failures"]
    lines = [
        f"{summary['requests']} requests in {summary['seconds']:.1f} s, "
        f"{sum(failures.values())} failed",
        f"{'':20}" + "".join(f"{name:>10}" for name in _PERCENTILES),
    ]
    for key, title in _TITLES.items():
        percentiles = summary[f"{key}_seconds"]
        if percentiles:
            cells = "".join(f"{1e3 * seconds:10.1f}" for seconds in percentiles.values())
            lines.append(f"{title + ', ms':20}{cells}")
    rates = (f"{summary[f'{n}_per_second']:.2f} {n}" for n in ("requests", "images", "tokens"))
    lines.append("Per second: " + ", ".join(rates))
    lines += [f"{count} failed with {cause}" for cause, count in failures.items()]
    return "\n".join(lines)
