#!/usr/bin/env python3
"""Measure how processor time and memory grow with layers, vocabulary and prompt.

Each is made ten times the usual. The exit status is 1 if a cost grows more than the job did.

    compile     the model without weights, with `--weights external` and the flags after `--`
    generate    the model with narrow layers, on one thread: a prompt of 256 tokens, and 16 new ones
    tokenize    1 MiB of prose, then its letters alone, which are one word

    scaling.py llama-3.1-8b qwen3-30b-a3b -- --target cuda:sm_90
    scaling.py llama-3.2-1b --tokenizer hf:HuggingFaceTB/SmolLM2-135M-Instruct
"""

import argparse
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from families import Family
from make_model import PRESETS, shrink, write

GROWTH = 10
# Larger tables miss the processor's caches more often.
TOLERANCE = 1.3
# The factors of the layers, the vocabulary and the prompt, in each column.
COLUMNS = [(1, 1, 1), (GROWTH, 1, 1), (1, GROWTH, 1), (1, 1, GROWTH)]
PROMPT_TOKENS = 256

# User seconds and peak MiB.
Cost = tuple[float, float]


def cost(*command: object) -> Cost:
    # GNU time, since a child of this process would inherit its peak memory.
    words = ["time", "--format=%U %M", *map(str, command)]
    run = subprocess.run(words, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, check=False)
    if run.returncode != 0:
        sys.exit(run.stderr)
    seconds, kibibytes = run.stderr.splitlines()[-1].split()
    return float(seconds), int(kibibytes) / 1024


def compiling(name: str, folder: Path, commands: Path, flags: list[str]) -> list[Cost | None]:
    model, path = replace(PRESETS[name], shards=1), folder / "model.gguf"
    costs: list[Cost | None] = []
    for layers, vocabulary, _ in COLUMNS[:3]:
        write(
            name, replace(model, layers=model.layers * layers, vocab=model.vocab * vocabulary), path, True, 0
        )
        output = ["-o", folder / "model.plan", "--weights", "external"]
        costs.append(cost(commands / "sinter", "compile", path, *output, *flags))
    return [*costs, None]


def generating(name: str, folder: Path, commands: Path) -> list[Cost | None]:
    model, path, plan = PRESETS[name], folder / "model.gguf", folder / "model.plan"
    narrow = model.shrunk() if isinstance(model, Family) else shrink(model)
    costs: list[Cost | None] = []
    for layers, vocabulary, prompt in COLUMNS:
        grown = replace(narrow, layers=model.layers * layers, vocab=model.vocab * vocabulary, shards=1)
        write(name, grown, path, False, 0)
        tokens = PROMPT_TOKENS * prompt
        cost(commands / "sinter", "compile", path, "-o", plan, "-c", tokens + 64)
        work = ["-p", "a" * tokens, "-n", 16, "--ignore-eos", "-t", 1]
        costs.append(cost(commands / "sinter-run", "generate", plan, *work))
    return costs


def tokenizing(model: str, prose: bytes, folder: Path, commands: Path) -> list[Cost | None]:
    def of(mebibytes: int) -> Cost:
        size = mebibytes << 20
        (folder / "text").write_bytes((prose * (size // len(prose) + 1))[:size])
        return cost(commands / "sinter", "tokenize", model, "-f", folder / "text")

    of(1)  # The first use of a model from the hub downloads and converts it.
    return [of(1), None, None, of(GROWTH)]


def report(label: str, costs: list[Cost | None], attends: bool = False) -> bool:
    """Prints a row, and says whether it stays within its job."""
    print(f"| {label} |", *(f"{each[0]:.2f} s, {each[1]:.0f} MiB |" if each else "|" for each in costs))
    seconds, memory = (GROWTH * TOLERANCE * usual for usual in costs[0] or (0, 0))
    # Each token attends to all before it, so that job grows with the square of the prompt.
    limits = [seconds * (prompt if attends else 1) for _, _, prompt in COLUMNS]
    return all(
        each[0] <= most and each[1] <= memory for each, most in zip(costs, limits, strict=True) if each
    )


def main() -> None:
    root = Path(__file__).parents[1]
    dashes = [*sys.argv, "--"].index("--")
    own, flags = sys.argv[1:dashes], sys.argv[dashes + 1 :]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="+", choices=PRESETS)
    parser.add_argument("--tokenizer", metavar="MODEL", help="a model with a trained vocabulary")
    parser.add_argument("--commands", type=Path, default=root / "target/release")
    arguments = parser.parse_args(own)

    print("| | Usual | 10 times the layers | The vocabulary | The prompt |\n|---|--:|--:|--:|--:|")
    is_within = True
    with tempfile.TemporaryDirectory() as name:
        folder, commands = Path(name), arguments.commands
        for model in arguments.models:
            is_within &= report(f"Compile {model}", compiling(model, folder, commands, flags))
        for model in arguments.models:
            is_within &= report(f"Generate, {model}", generating(model, folder, commands), attends=True)
        if arguments.tokenizer:
            prose = (root / "LICENSE-APACHE").read_bytes()
            for label, text in [("prose", prose), ("letters alone", re.sub(rb"[^A-Za-z]", b"", prose))]:
                is_within &= report(
                    f"Tokenize {label}", tokenizing(arguments.tokenizer, text, folder, commands)
                )
    sys.exit(0 if is_within else 1)


if __name__ == "__main__":
    main()
