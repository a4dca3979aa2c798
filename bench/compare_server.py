#!/usr/bin/env python3
"""Time `sinter-run serve`: against llama.cpp's batched decode, and with a repeated prefix.

    compare_server.py llama-3.2-1b -t 2
    compare_server.py model.gguf --clients 4 --prefix 0

Sinter's rate is what its clients see over HTTP: streamed, sampled with the defaults, from the first
request to the last byte. llama.cpp's is its bare decode of as many sequences, with no sampling or server.
The two take turns. The model is named as for compare.py.
"""

import argparse
import json
import os
import random
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import compare
import serving

# Tokens that differ between two prompts with one prefix.
QUESTION_TOKENS = 8


def random_tokens(count: int) -> list[int]:
    return [random.randrange(3, 1000) for _ in range(count)]


def complete(server: serving.Server, prompt: list[int], tokens: int) -> serving.Json:
    body = {"prompt": prompt, "max_tokens": tokens, "ignore_eos": True, "stream": True}
    with closing(serving.connect(server.port)) as connection:
        serving.send(connection, "/v1/completions", body | {"stream_options": {"include_usage": True}})
        return serving.usage_of(connection.getresponse())


def total_rate(server: serving.Server, clients: int, tokens: int) -> float:
    with ThreadPoolExecutor(clients) as pool:
        started = time.perf_counter()
        usages = list(pool.map(lambda _: complete(server, random_tokens(1), tokens), range(clients)))
        elapsed = time.perf_counter() - started
    return sum(int(usage["completion_tokens"]) for usage in usages) / elapsed


def first_token_seconds(server: serving.Server, prefix: list[int]) -> float:
    started = time.perf_counter()
    complete(server, prefix + random_tokens(QUESTION_TOKENS), 1)
    return time.perf_counter() - started


def compare_rates(server: serving.Server, model: Path, arguments: argparse.Namespace) -> dict[str, float]:
    work = ["-p", 0, "-n", arguments.n, "-np", arguments.clients, "-t", arguments.t, "-r", arguments.r]
    peer = [sys.executable, compare.HERE / "peer.py", "bench", model, *work]
    engines = {
        "Sinter": lambda: statistics.median(
            total_rate(server, arguments.clients, arguments.n) for _ in range(arguments.r)
        ),
        "llama.cpp": lambda: float(json.loads(compare.run(peer))["decode_tps"]),
    }
    rates: dict[str, compare.Rates] = {engine: {"prefill_tps": [0], "decode_tps": []} for engine in engines}
    for index in range(arguments.rounds):
        for engine in list(engines)[:: -1 if index % 2 else 1]:
            rates[engine]["decode_tps"].append(rate := engines[engine]())
            print(f"round {index + 1}, {engine}: {rate:.1f} tokens/s", file=sys.stderr)
    return compare.summarize(rates["Sinter"], rates["llama.cpp"])["decode_tps"]


def compare_prefixes(server: serving.Server, arguments: argparse.Namespace) -> dict[str, float]:
    prefixes = [random_tokens(arguments.prefix) for _ in range(arguments.rounds)]
    pairs = [[first_token_seconds(server, prefix) for _ in range(2)] for prefix in prefixes]
    new, repeated = (statistics.median(times) for times in zip(*pairs, strict=True))
    return {"new_seconds": new, "repeated_seconds": repeated, "ratio": new / repeated}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    counts = {
        "--clients": (8, "clients at once"),
        "-n": (128, "tokens for each client; 0 skips that half"),
        "--prefix": (2000, "tokens of the repeated prefix; 0 skips that half"),
        "-t": (len(os.sched_getaffinity(0)), "threads"),
        "-r": (1, "repeats within a round"),
        "--rounds": (3, "turns of each engine"),
    }
    for flag, (default, meaning) in counts.items():
        parser.add_argument(flag, type=int, default=default, help=f"{meaning} (default {default})")
    parser.add_argument("--json", action="store_true", help="print the summary as JSON")
    serving.add_commands_flag(parser)
    arguments = parser.parse_args()
    if min(arguments.clients, arguments.t, arguments.r, arguments.rounds) < 1:
        parser.error("--clients, -t, -r and --rounds must be at least 1")
    model = compare.find_model(arguments.model)

    summary = {}
    with tempfile.TemporaryDirectory(dir=arguments.commands) as folder:
        plan = Path(folder) / "model.plan"
        context = max(arguments.prefix, arguments.n) + compare.WARM_UP_TOKENS
        limits = ["-np", arguments.clients, "-c", context]
        compare.run([arguments.commands / "sinter", "compile", model, "-o", plan, *limits])
        with serving.serve(arguments.commands, plan, "-t", arguments.t, "--log-disable") as server:
            total_rate(server, arguments.clients, 4)
            if arguments.n > 0:
                summary["decode_tps"] = compare_rates(server, model, arguments)
            if arguments.prefix > 0:
                summary["first_token"] = compare_prefixes(server, arguments)

    if arguments.json:
        print(json.dumps(summary))
        return
    if times := summary.pop("first_token", None):
        print(
            f"first token after {arguments.prefix} tokens: {times['new_seconds']:.3f} s when new, "
            f"{times['repeated_seconds']:.3f} s when repeated, ratio {times['ratio']:.1f}"
        )
    if summary:
        compare.print_table(summary)


if __name__ == "__main__":
    main()
