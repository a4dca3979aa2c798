#!/usr/bin/env python3
"""Print kubernetes.yaml with the memory, the GPUs and the time to start that a plan needs.

sinter compile model.gguf -o model.plan --target cpu:x86-64-v3 -np 8 --json >report.json
kubernetes.py report.json --image IMAGE | kubectl apply -f -
"""

import argparse
import json
import math
import sys
from pathlib import Path
from string import Template
from typing import Any

MIB = 1 << 20
# The driver's own memory on the host, and the buffers through which weights are uploaded.
HOST_BYTES_PER_GPU = 1024 * MIB
GPU_RESOURCES = {"cuda": "nvidia.com/gpu", "rocm": "amd.com/gpu", "musa": "mthreads.com/gpu"}
SLOW_DISK_BYTES_PER_SECOND = 50 * MIB
PROBE_PERIOD_SECONDS = 5


def limits(report: dict[str, Any], cpus: int) -> dict[str, object]:
    gpus: dict[str, int] = {}
    memory = 0
    for device in report["devices"]:
        if resource := GPU_RESOURCES.get(device["target"].partition(":")[0]):
            gpus[resource] = gpus.get(resource, 0) + 1
            memory += HOST_BYTES_PER_GPU
        else:
            memory += sum(device[f"{part}_bytes"] for part in ("weights", "kv", "scratch", "runner"))
    return {"cpu": cpus, "memory": f"{math.ceil(memory / MIB)}Mi", **gpus}


def startup_periods(report: dict[str, Any]) -> int:
    weights = sum(int(device["weights_bytes"]) for device in report["devices"])
    return math.ceil((60 + weights / SLOW_DISK_BYTES_PER_SECOND) / PROBE_PERIOD_SECONDS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("report", type=Path, help="what `sinter compile --json` printed")
    parser.add_argument("--image", required=True, help="built from the Containerfile")
    parser.add_argument("--plan", default="model.plan", help="its path on the volume (default model.plan)")
    parser.add_argument("--replicas", type=int, default=2, help="default 2")
    parser.add_argument("--cpus", type=int, default=4, help="for each replica (default 4)")
    arguments = parser.parse_args()
    try:
        report = json.loads(arguments.report.read_bytes())
        values = {"limits": limits(report, arguments.cpus), "startup_periods": startup_periods(report)}
    except (OSError, ValueError, LookupError, TypeError) as error:
        sys.exit(f"error: cannot read a compile report from {arguments.report}: {error!r}")
    values |= {"image": arguments.image, "plan": f"/models/{arguments.plan}", "replicas": arguments.replicas}
    template = Template(Path(__file__).with_suffix(".yaml").read_text())
    print(template.substitute({name: json.dumps(value) for name, value in values.items()}), end="")


if __name__ == "__main__":
    main()
