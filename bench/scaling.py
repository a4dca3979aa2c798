#!/usr/bin/env python3
"""Measure how the compiler's processor time and memory grow with layers and vocabulary.

Each model is written without weights, as published and with ten times its layers or its vocabulary.
It is compiled with `--weights external`. The exit status is 1 if a cost grows more than the job did.

    scaling.py llama-3.1-8b qwen3-30b-a3b -- --target cuda:sm_90
"""

import argparse
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from make_model import PRESETS, write

GROWTH = 10
# Larger tables miss the processor's caches more often.
TOLERANCE = 1.3


def cost(command: list[str]) -> tuple[float, float]:
    """User seconds and peak MiB."""
    # GNU time, since a child of this process would inherit its peak memory.
    run = subprocess.run(["time", "--format=%U %M", *command], capture_output=True, text=True, check=False)
    if run.returncode != 0:
        sys.exit(run.stderr)
    seconds, kibibytes = run.stderr.splitlines()[-1].split()
    return float(seconds), int(kibibytes) / 1024


def main() -> None:
    dashes = [*sys.argv, "--"].index("--")
    own, flags = sys.argv[1:dashes], sys.argv[dashes + 1 :]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="+", choices=PRESETS)
    parser.add_argument("--commands", type=Path, default=Path(__file__).parents[1] / "target/release")
    arguments = parser.parse_args(own)

    print("| Model | As published | 10 times the layers | 10 times the vocabulary |\n|---|--:|--:|--:|")
    is_linear = True
    for name in arguments.models:
        model = replace(PRESETS[name], shards=1)
        costs = []
        for layers, vocabulary in [(1, 1), (GROWTH, 1), (1, GROWTH)]:
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder, "model.gguf")
                grown = replace(model, layers=model.layers * layers, vocab=model.vocab * vocabulary)
                write(name, grown, path, True, 0)
                output = ["-o", f"{folder}/model.plan", "--weights", "external"]
                costs.append(
                    cost([str(arguments.commands / "sinter"), "compile", str(path), *output, *flags])
                )
        print(
            f"| {name} |", *(f"{seconds:.2f} s, {memory:.0f} MiB |" for seconds, memory in costs), flush=True
        )
        most = [GROWTH * TOLERANCE * usual for usual in costs[0]]
        is_linear &= all(seconds <= most[0] and memory <= most[1] for seconds, memory in costs)
    sys.exit(0 if is_linear else 1)


if __name__ == "__main__":
    main()
