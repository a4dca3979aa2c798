#!/usr/bin/env python3
"""Replay a trained model's routing through caches of experts, and print each policy's hit rate.

    sinter compile hf:ibm-granite/granite-3.1-1b-a400m-instruct:Q8_0 -o granite.plan
    sinter tokenize hf:ibm-granite/granite-3.1-1b-a400m-instruct:Q8_0 -f answer.txt >ids.txt
    cargo run --release --example record_routing granite.plan <ids.txt >routing.txt
    expert_cache.py routing.txt ...

The files follow each other as one decode. Every miss is offered to the cache, and uploads are
given as a share of all choices.
"""

import argparse
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path

SHARES = (8, 4, 2)
# What is left of an expert's count after a token.
DECAY = 0.97

# For each token of one layer, its experts.
Trace = list[list[int]]
# The worth of a cached expert: from its decayed count, and the token that used it last.
Worth = Callable[[float, int], float]
# Hits and uploads.
Outcome = tuple[int, int]


def replay(trace: Trace, slots: int, worth: Worth, always_admits: bool) -> Outcome:
    cached: set[int] = set()
    counts: dict[int, float] = defaultdict(float)
    last_used: dict[int, int] = {}
    hits = uploads = 0
    for token, experts in enumerate(trace):
        for expert in counts:
            counts[expert] *= DECAY
        for expert in experts:
            counts[expert] += 1
            last_used[expert] = token
        worths = {expert: worth(counts[expert], last_used[expert]) for expert in cached.union(experts)}
        hits += len(cached.intersection(experts))
        for miss in sorted(set(experts) - cached, key=worths.__getitem__, reverse=True):
            victim = min(cached.difference(experts), key=worths.__getitem__, default=None)
            if (
                len(cached) == slots
                and victim is not None
                and (always_admits or worths[victim] < worths[miss])
            ):
                cached.remove(victim)
            if len(cached) < slots:
                cached.add(miss)
                uploads += 1
    return hits, uploads


def fixed(trace: Trace, slots: int) -> Outcome:
    """With the experts that turn out to be used most."""
    counts = Counter(expert for experts in trace for expert in experts)
    return sum(count for _, count in counts.most_common(slots)), slots


POLICIES: dict[str, Callable[[Trace, int], Outcome]] = {
    "the most recent (LRU)": lambda trace, slots: replay(trace, slots, lambda _, last: last, True),
    "the most used of late": lambda trace, slots: replay(trace, slots, lambda count, _: count, False),
    "the best fixed set": fixed,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("routings", nargs="+", type=Path, metavar="FILE")
    layers: dict[tuple[int, int], Trace] = defaultdict(list)
    for path in parser.parse_args().routings:
        for line in path.read_text().splitlines():
            layer, count, *experts = map(int, line.split())
            layers[layer, count].append(experts)
    choices = sum(len(experts) for trace in layers.values() for experts in trace)
    print(f"{'hits (uploads) at':<24}", *(f"{f'1/{share}':>14}" for share in SHARES))
    for name, policy in POLICIES.items():
        cells = []
        for share in SHARES:
            outcomes = [policy(trace, count // share) for (_, count), trace in layers.items()]
            hits, uploads = (sum(each) / choices for each in zip(*outcomes, strict=True))
            cells.append(f"{hits:>6.1%} ({uploads:>5.1%})")
        print(f"{name:<24}", *cells)


if __name__ == "__main__":
    main()
