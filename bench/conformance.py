#!/usr/bin/env python3
"""Judge Sinter's logits against llama.cpp by accuracy.py's rule, for prefill and for single steps.

    conformance.py check                                  the default groups on this CPU
    conformance.py check types kimi-k2 --on cranelift --on cpu:x86-64-v3 --on sim:sm_90
    conformance.py list                                   every group and case

Name groups, or cases by regular expression. The first four groups are the default:

    types           each weight type of make_model.py in a small dense model
    models          every preset in make_model.py itself, shrunk
    families        its other presets, shrunk, at positions 540 to 799
    variants        one tensor per expert, three shards, deepseek2 with no query rank and softmax
                    gating, deepseek2 with expert groups, and K.Q products beyond float16
    expert-types    each weight type in a small mixture of experts
    long            positions 5,000 to 5,259, with rope factors and with YaRN
    timed           two layers at full width, at the batch sizes and depths of the benchmarks
    batches         the same for the programs of a plan with many sequences
    offload         weights on the host, which a GPU streams and caches
    caches          q8_0 and q4_0 caches
    trained         SmolLM2 and GPT-2 in three mixes each, on prose (downloads both)
    trained-caches  q8_0 and q4_0 caches on SmolLM2

For a GPU machine that has only sinter-run, this folder, numpy and gguf, there are three phases.
`prepare` writes compressed plans without weights. `run` writes the same models again, runs the
plans in parallel, and packs the last rows into files of under 16 MiB. Trained models cannot travel.

    here     conformance.py prepare PLANS types models variants long caches --on cuda:sm_90
    there    conformance.py run PLANS RESULTS --bin FOLDER_OF_SINTER_RUN
    here     conformance.py judge RESULTS

Models and llama.cpp's logits are kept in --work. The exit status is 1 if any case fails.
"""

import argparse
import json
import os
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from accuracy import divergence, judged
from conformance_cases import (
    BENCH,
    DEFAULT_GROUPS,
    Case,
    Trained,
    all_cases,
    fingerprint,
    model_file,
    select,
    token_ids,
)

MODES = {"prefill": [], "step-1": ["--step", "1"]}
PLANS = "plans.tar.xz"
RESULT_FILE_BYTES = 15 * 2**20


@dataclass(frozen=True)
class Result:
    case: Case
    target: str
    mode: str
    # A text says why there are none.
    logits: np.ndarray | str


class CommandError(Exception):
    pass


def check(a: argparse.Namespace) -> Iterator[Result]:
    for target in a.on or ["cpu"]:
        for case in select(a.cases or DEFAULT_GROUPS):
            with tempfile.TemporaryDirectory() as folder:
                plan = Path(folder) / "model.plan"
                try:
                    compile_plan(a, case, target, plan, a.weights)
                except CommandError as error:
                    yield Result(case, target, "compile", str(error))
                    continue
                flags = ["--strict"] if a.strict else []
                yield from run_plan(a, case, target, plan, token_ids(case, a.work), case.rows, flags)


def prepare(a: argparse.Namespace) -> None:
    cases = select(a.cases or DEFAULT_GROUPS)
    if any(isinstance(case.model, Trained) for case in cases):
        sys.exit("the other machine cannot write a trained model")
    jobs = [(case, target) for target in a.on or ["cuda:sm_90"] for case in cases]
    for case in cases:
        model_file(case.model, a.work)
    a.plans.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor(a.jobs) as pool:
        folder = Path(name)

        def compile_one(number: int) -> dict[str, object] | None:
            (case, target), plan = jobs[number], f"{number}.plan"
            try:
                compile_plan(a, case, target, folder / plan, "external")
            except CommandError as error:
                print(f"FAIL {case.name} on {target}: {error}", flush=True)
                return None
            return {"case": case.name, "target": target, "plan": plan, "ids": token_ids(case, a.work)}

        index = [job for job in pool.map(compile_one, range(len(jobs))) if job]
        (folder / "index.json").write_text(json.dumps(index))
        with tarfile.open(a.plans / PLANS, "w:xz", preset=1) as tar:
            tar.add(folder, ".")
    print(f"{a.plans / PLANS}: {len(index)} plans, {(a.plans / PLANS).stat().st_size / 2**20:.1f} MiB")
    sys.exit(len(index) < len(jobs))


def run(a: argparse.Namespace) -> None:
    cases = {case.name: case for case in all_cases()}
    with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor(a.jobs) as pool:
        folder = Path(name)
        with tarfile.open(a.plans / PLANS) as tar:
            for member in tar:
                if file := tar.extractfile(member):
                    (folder / Path(member.name).name).write_bytes(file.read())
        index = json.loads((folder / "index.json").read_text())
        list(pool.map(lambda model: model_file(model, a.work), {cases[job["case"]].model for job in index}))

        def run_one(number: int) -> list[Result]:
            job, start = index[number], time.monotonic()
            case = cases[job["case"]]
            results = list(run_plan(a, case, job["target"], folder / job["plan"], job["ids"], a.last, []))
            errors = {result.logits for result in results if isinstance(result.logits, str)}
            print(f"{case.name}: {time.monotonic() - start:.1f} s", *errors, flush=True)
            return results

        save((result for results in pool.map(run_one, range(len(index))) for result in results), a.results)


def save(results: Iterable[Result], folder: Path) -> None:
    """Rounds to float16, which adds about 1e-7 to a divergence: a hundredth of the rule's floor."""
    folder.mkdir(parents=True, exist_ok=True)
    for stale in folder.glob("results-*.npz"):
        stale.unlink()
    parts: list[dict[str, np.ndarray]] = [{}]
    for r in results:
        array = np.array(r.logits) if isinstance(r.logits, str) else r.logits.astype(np.float16)
        if sum(x.nbytes for x in parts[-1].values()) + array.nbytes > RESULT_FILE_BYTES:
            parts.append({})
        parts[-1][f"{r.case.name} {r.target} {r.mode}"] = array
        # A run that is stopped early still leaves what it has.
        np.savez(folder / f"results-{len(parts)}.npz", allow_pickle=False, **parts[-1])


def load(folder: Path) -> Iterator[Result]:
    cases = {case.name: case for case in all_cases()}
    for file in sorted(folder.glob("results-*.npz")):
        for key, array in np.load(file).items():
            name, target, mode = key.split()
            yield Result(cases[name], target, mode, array if array.ndim else str(array))


def judge(results: Iterable[Result], work: Path) -> None:
    print(f"{'':4} {'case':28} {'target':14} {'mode':8} KL from exact (llama.cpp's)")
    verdicts = []
    for result in results:
        passed, figures = verdict(result, work)
        verdicts.append(passed)
        word = "ok" if passed else "FAIL"
        print(f"{word:4} {result.case.name:28} {result.target:14} {result.mode:8} {figures}", flush=True)
    print(f"{sum(verdicts)} of {len(verdicts)} pass")
    sys.exit(not verdicts or not all(verdicts))


def verdict(result: Result, work: Path) -> tuple[bool, str]:
    if isinstance(result.logits, str):
        return False, result.logits
    exact, theirs = (x[-len(result.logits) :] for x in oracle(result.case, work))
    if result.logits.shape != exact.shape or not np.isfinite(result.logits).all():
        return False, f"expected finite logits of shape {exact.shape}, got shape {result.logits.shape}"
    mine = divergence(exact, result.logits.astype(np.float32))
    return judged(mine, float(np.median(theirs)), theirs.max())


def oracle(case: Case, work: Path) -> tuple[np.ndarray, np.ndarray]:
    """The exact logits, and llama.cpp's divergence from them."""
    import peer  # The machine of the `run` phase has no llama.cpp.

    model = model_file(case.as_llama_cpp_reads_it().model, work)
    ids = token_ids(case, work)

    def logits(cache: str) -> np.ndarray:
        path = work / "llama.cpp" / f"{fingerprint(model.relative_to(work), ids, case.rows, cache)}.npy"
        if not path.exists():
            path.parent.mkdir(exist_ok=True)
            # llama.cpp's threads spin, so on a busy machine few are the fastest.
            threads = max(1, (os.cpu_count() or 1) // 4)
            np.save(
                path, peer.logits(model, ids, cache == "exact", case.rows, (cache, cache), threads=threads)
            )
        return np.asarray(np.load(path))

    exact = logits("exact")
    return exact, divergence(exact, logits(case.cache))


def compile_plan(a: argparse.Namespace, case: Case, target: str, plan: Path, weights: str) -> None:
    device = ["--cpu-codegen", "cranelift"] if target == "cranelift" else ["--target", target]
    flags = ["--weights", weights, "-c", str(case.tokens), "-ctk", case.cache, "-ctv", case.cache]
    flags += ["-ub", str(case.step), *case.flags.split()]
    execute([a.bin / "sinter", "compile", model_file(case.model, a.work), "-o", plan, *device, *flags])


def run_plan(
    a: argparse.Namespace, case: Case, target: str, plan: Path, ids: list[int], rows: int, flags: list[str]
) -> Iterator[Result]:
    ids_file, output = plan.with_suffix(".ids"), plan.with_suffix(".npy")
    ids_file.write_text(" ".join(map(str, ids)))
    command = [a.bin / "sinter-run", "logits", plan, "--gguf", model_file(case.model, a.work), *flags]
    command += ["--ids", ids_file, "-o", output, "--last", str(min(rows, case.rows)), "-t", str(a.threads)]
    for mode, step in MODES.items():
        try:
            execute(command + step, a.timeout)
            yield Result(case, target, mode, np.load(output))
        except CommandError as error:
            yield Result(case, target, mode, str(error))


def execute(command: list[str | Path], timeout: float | None = None) -> None:
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=timeout)
    except subprocess.TimeoutExpired:
        raise CommandError(f"still running after {timeout} s") from None
    except OSError as error:
        sys.exit(f"cannot start {command[0]} ({error.strerror}); build it, or name its folder with --bin")
    if done.returncode:
        raise CommandError(f"status {done.returncode}: {' '.join(done.stderr.split())[-600:]}")


def arguments() -> argparse.Namespace:
    p = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    verbs = p.add_subparsers(dest="verb", required=True)
    v = {name: verbs.add_parser(name) for name in ("check", "prepare", "run", "judge", "list")}
    build = BENCH.parent / "target"
    for name in ("prepare", "run"):
        v[name].add_argument("plans", type=Path, help="the folder of the plans")
        v[name].add_argument("-j", "--jobs", type=int, default=min(os.cpu_count() or 1, 16))
    for name in ("run", "judge"):
        v[name].add_argument("results", type=Path, help="the folder of the results")
    for name in ("check", "prepare"):
        v[name].add_argument("cases", nargs="*")
        v[name].add_argument("--on", action="append", help="cranelift, or a --target of sinter; repeatable")
    for name in ("check", "run"):
        v[name].add_argument("-t", "--threads", type=int, default=1)
        v[name].add_argument("--timeout", type=float, help="seconds for one run of one plan")
    for name in ("check", "prepare", "run"):
        v[name].add_argument("--bin", type=Path, default=build / "release", help="the folder of the commands")
    for name in ("check", "prepare", "run", "judge"):
        v[name].add_argument("--work", type=Path, default=build / "conformance")
    v["check"].add_argument("--weights", choices=["embed", "external"], default="embed")
    v["check"].add_argument("--strict", action="store_true", help="have a simulated GPU look for races")
    v["run"].add_argument("--last", type=int, default=Case.rows, help="rows to keep; the rule needs 250")
    return p.parse_args()


def main() -> None:
    a = arguments()
    if a.verb == "check":
        judge(check(a), a.work)
    elif a.verb == "prepare":
        prepare(a)
    elif a.verb == "run":
        run(a)
    elif a.verb == "judge":
        judge(load(a.results), a.work)
    else:
        print("\n".join(f"{case.group:16}{case.name}" for case in all_cases()))


if __name__ == "__main__":
    main()
