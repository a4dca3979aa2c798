#!/usr/bin/env python3
"""Measure Sinter on this machine's NVIDIA GPU, beside llama.cpp's recorded figures for an H100.

    gpu.py                          the main tables of docs/performance.md
    gpu.py llama-3.1-8b             their rows for one model
    gpu.py --table architectures    models that llama.cpp was not measured on
    gpu.py --table sparse           sparse attention, near the start of a context and deep in it
    gpu.py --sweep                  batch sizes from 1 to 2,048, on three kinds of model

The sweep fails unless every batch gives at least 95% of the total tokens per second of any smaller
one, and on a dense model a step of up to 8 tokens costs at most 1.35 single steps.

The recorded figures come from `peer.py bench --gpu`, and hold for an H100 80GB HBM3 alone. On
another GPU, `compare.py --gpu` measures both engines.
"""

import argparse
import json
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from batch_sweep import MOST_SEQUENCES, SIZES, Sweep, plot
from compare import HERE, Command, run
from gpu_rows import MAIN, TABLES, Plan, Row

# Whether each is dense. The others have routed experts, and recurrent layers.
SWEPT_MODELS = {"llama-3.1-8b": True, "qwen3-30b-a3b": False, "qwen3.5-9b": False}


@dataclass(frozen=True)
class Bench:
    commands: Path
    models: Path
    plans: Path

    def prepare(self, plans: set[Plan]) -> None:
        """Writes the models that are missing, and compiles the plans."""
        for plan in plans:
            self.write_model(plan)
        with ThreadPoolExecutor() as pool:
            list(pool.map(self.compile, plans))

    def write_model(self, plan: Plan) -> None:
        model = self.models / plan.model_file()
        if not model.exists():
            partial = model.with_suffix(".partial")
            weight_type = ["--type", plan.weight_type] if plan.weight_type else []
            run([sys.executable, HERE / "timing_model.py", plan.model, partial, *weight_type])
            partial.rename(model)

    def compile(self, plan: Plan) -> None:
        model = self.models / plan.model_file()
        run([self.commands / "sinter", "compile", model, "-o", self.plans / plan.file(), *plan.flags()])

    def measure(self, plan: Plan, work: Command) -> dict[str, float]:
        files = [self.plans / plan.file(), "--gguf", self.models / plan.model_file()]
        result = json.loads(run([self.commands / "sinter-run", "bench", *files, "--json", *work]))
        return {kind: float(result[f"{kind}_tps"]) for kind in ("prefill", "decode")}

    def row(self, row: Row) -> str:
        work = ["-p", row.prefill, "-n", 0 if row.prefill else 128, "-d", row.depth, "-np", row.sequences]
        rate = self.measure(row.plan(), work)["prefill" if row.prefill else "decode"]
        comparison = f"{row.recorded:>11}{rate / row.recorded:>7.2f}" if row.recorded else ""
        return f"{row.model:<30}{row.label():<36}{rate:>10.0f}{comparison}"

    def sweep(self, name: str, sizes: list[int]) -> Sweep:
        sweep = Sweep(name, is_dense=SWEPT_MODELS[name])
        for size in sizes:
            decodes = size <= MOST_SEQUENCES
            work = ["-p", size, "-n", 16 if decodes else 0, "-np", size if decodes else 1, "-r", 5]
            rates = self.measure(swept_plan(name), work)
            sweep.prefill[size] = rates["prefill"]
            if decodes:
                sweep.decode[size] = rates["decode"]
        for row in MAIN:
            if row.model != name or not row.recorded or row.depth or row.weight_type:
                continue
            if row.prefill:
                sweep.recorded_prefill[row.prefill] = row.recorded
            else:
                sweep.recorded_decode[row.sequences] = row.recorded
        return sweep


def swept_plan(name: str) -> Plan:
    return Plan(name, sequences=MOST_SEQUENCES)


def print_rows(bench: Bench, rows: list[Row]) -> None:
    bench.prepare({row.plan() for row in rows})
    print(f"{'tokens/s':<66}{'Sinter':>10}{'llama.cpp':>11}{'ratio':>7}")
    for row in rows:
        print(bench.row(row), flush=True)


def print_sweeps(bench: Bench, names: list[str], sizes: list[int]) -> list[Sweep]:
    bench.prepare({swept_plan(name) for name in names})
    sweeps = []
    for name in names:
        sweeps.append(bench.sweep(name, sizes))
        print(sweeps[-1].table(), end="\n\n", flush=True)
    return sweeps


def main() -> None:
    target = HERE.parent / "target"
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="MODEL", help="the models to measure [default: all]")
    work = parser.add_mutually_exclusive_group()
    work.add_argument("--table", choices=TABLES, default="main", help="the rows to measure [default: main]")
    work.add_argument("--sweep", action="store_true", help="sweep batch sizes, and check the rule")
    parser.add_argument(
        "--sizes", type=int, nargs="+", default=SIZES, metavar="N", help="the sweep's batch sizes"
    )
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw the sweep, with matplotlib")
    parser.add_argument("--commands", type=Path, default=target / "release", help="the folder of sinter-run")
    parser.add_argument("--models", type=Path, default=target / "models", help="where to keep the models")
    arguments = parser.parse_args()
    rows = TABLES[arguments.table]
    known = list(SWEPT_MODELS if arguments.sweep else dict.fromkeys(row.model for row in rows))
    if unknown := set(arguments.names) - set(known):
        parser.error(f"{', '.join(sorted(unknown))} is not among {', '.join(known)}")
    if not all(1 <= size <= SIZES[-1] for size in arguments.sizes):
        parser.error(f"a batch size is from 1 to {SIZES[-1]}")
    names = list(dict.fromkeys(arguments.names)) or known

    arguments.models.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(arguments.commands, arguments.models, Path(folder))
        if not arguments.sweep:
            print_rows(bench, [row for row in rows if row.model in names])
            return
        sweeps = print_sweeps(bench, names, sorted(set(arguments.sizes)))
    if arguments.plot:
        plot(sweeps, arguments.plot)
    if faults := [fault for sweep in sweeps for fault in sweep.faults()]:
        sys.exit("\n".join(["The rule is broken:", *faults]))
    print("The rule holds.")


if __name__ == "__main__":
    main()
