#!/usr/bin/env python3
"""Judge the tests' models on any target by the logits in tests/recorded. It needs no llama.cpp.

    cargo run --example write_test_models -- MODELS >MODELS/list.json
    check_recorded.py MODELS --on cuda                  every architecture and weight type
    check_recorded.py MODELS --on cuda 'lfm.*' NVFP4    those that match a regular expression

The rule is accuracy.py's, for prefill and for single steps. The exit status is 1 if any case fails.
"""

import argparse
import json
import os
import re
import struct
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from accuracy import divergence, judged
from conformance import MODES
from recordings import RECORDED, ROOT, STEPS_PER_UNIT


def judge(a: argparse.Namespace, case: dict[str, Any], rows: int) -> list[tuple[bool, str]]:
    """A verdict and its figures for each mode. record_test_data.py describes the recording."""
    name, cache = case["name"], case["cache"]
    recording = (RECORDED / f"{name}.logits").read_bytes()
    checksum, median, worst = struct.unpack_from("<Qff", recording)
    if checksum != case["checksum"]:
        return [(False, f"{name}: the recording is of another model")]
    exact = np.frombuffer(recording, "<i2", offset=16).reshape(rows, -1) / STEPS_PER_UNIT
    verdicts = []
    with tempfile.TemporaryDirectory() as folder:
        plan, ids, output = (Path(folder) / file for file in ("model.plan", "ids.txt", "logits.npy"))
        ids.write_text(" ".join(map(str, case["ids"])))
        limits = ["-c", len(case["ids"]), "-ub", rows, "-ctk", cache, "-ctv", cache]
        execute(a.bin / "sinter", "compile", a.models / f"{name}.gguf", "-o", plan, "--target", a.on, *limits)
        for mode, step in MODES.items():
            flags = ["--ids", ids, "-o", output, "--last", rows, "-t", 1, *step]
            execute(a.bin / "sinter-run", "logits", plan, *flags)
            passed, figures = judged(divergence(exact, np.load(output)), median, worst)
            verdicts.append((passed, f"{name:24} {mode:8} {figures}"))
    return verdicts


def execute(*command: object) -> None:
    subprocess.run(list(map(str, command)), check=True, capture_output=True, text=True)


def main() -> None:
    p = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    p.add_argument("models", type=Path, help="the folder of the models and list.json")
    p.add_argument("cases", nargs="*", default=[".*"])
    p.add_argument("--on", default="cpu", help="a --target of sinter")
    p.add_argument("--bin", type=Path, default=ROOT / "target" / "release", help="the folder of the commands")
    p.add_argument("-j", "--jobs", type=int, default=min(os.cpu_count() or 1, 16))
    a = p.parse_intermixed_args()
    listed = json.loads((a.models / "list.json").read_text())
    cases = [case for case in listed["cases"] if any(re.fullmatch(each, case["name"]) for each in a.cases)]

    def attempt(case: dict[str, Any]) -> list[tuple[bool, str]]:
        try:
            return judge(a, case, listed["rows"])
        except subprocess.CalledProcessError as error:
            return [(False, f"{case['name']}: {error.stderr.strip()}")]

    print(f"{'':4} {'case':24} {'mode':8} KL from exact (llama.cpp's)")
    passes = []
    with ThreadPoolExecutor(a.jobs) as pool:
        for passed, line in (verdict for verdicts in pool.map(attempt, cases) for verdict in verdicts):
            passes.append(passed)
            print(f"{'ok' if passed else 'FAIL':4} {line}", flush=True)
    print(f"{sum(passes)} of {len(passes)} pass")
    sys.exit(not passes or not all(passes))


if __name__ == "__main__":
    main()
