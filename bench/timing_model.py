#!/usr/bin/env python3
"""Write a model of docs/performance.md, for timing only.

    timing_model.py qwen3.5-27b-mtp m.gguf
    timing_model.py llama-3.1-8b m.gguf --type Q8_0

It knows the presets of make_model.py, some with a multi-token prediction (MTP) head, and the first
layers of some that no GPU holds. It is quicker than make_model.py, because quantized tensors repeat
from layer to layer. Routers do not, so each layer chooses its own experts.
"""

import argparse
import os
import re
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import gguf
import make_model
from families import Family, Keys, Qwen35, Shapes
from gguf import GGMLQuantizationType as T


@dataclass(frozen=True, kw_only=True)
class Qwen35WithMtp(Qwen35):
    """The last block is the MTP head, which has full attention."""

    def keys(self) -> Keys:
        return super().keys() | {"nextn_predict_layers": 1}

    def layer(self, index: int) -> Shapes:
        if index < self.layers - 1:
            return super().layer(index)
        norms = self.norms("nextn.enorm", "nextn.hnorm", "nextn.shared_head_norm")
        return super().layer(3) | {"nextn.eh_proj": (self.width, 2 * self.width)} | norms


def with_mtp(preset: str) -> Qwen35WithMtp:
    model = make_model.PRESETS[preset]
    return replace(Qwen35WithMtp(**vars(model)), layers=model.layers + 1)


def cut(preset: str, **changes: Any) -> make_model.Model | Family:
    return replace(make_model.PRESETS[preset], layers=4, **changes)


MODELS = make_model.PRESETS | {
    "qwen3.5-9b-mtp": with_mtp("qwen3.5-9b"),
    "qwen3.5-27b-mtp": Qwen35WithMtp(layers=65, width=5120, ff=17408, heads=24, kv_heads=4, state_heads=48),
    "qwen3.5-35b-a3b-mtp": with_mtp("qwen3.5-35b-a3b"),
    "kimi-k2-4-layers": cut("kimi-k2"),
    "deepseek-v3.2-small": cut("deepseek-v3.2", experts=32),
    "deepseek-v4-flash-small": cut("deepseek-v4-flash", experts=32),
    "glm-5.2-small": cut("glm-5.2", experts=32),
    "glm-5.3-flash-small": cut("glm-5.3-flash", experts=32),
    "qwen3.8-flash-next-small": cut("qwen3.8-flash-next", experts=32, ngram_rows=10007),
}


def model_of(name: str, weight_type: str | None) -> make_model.Model | Family:
    return replace(MODELS[name], mix=weight_type or MODELS[name].mix, shards=1)


def fill(model: make_model.Model | Family, path: Path) -> None:
    """Writes the weights into a file that has holes for them."""
    alike = defaultdict(list)
    for tensor in gguf.GGUFReader(path).tensors:
        is_quantized = tensor.tensor_type not in (T.F32, T.I32)
        role = re.sub(r"^blk\.\d+", "", tensor.name) if is_quantized else tensor.name
        alike[role, tuple(tensor.shape), tensor.tensor_type].append(tensor)

    def write_copies(tensors: list[gguf.ReaderTensor]) -> None:
        first = tensors[0]
        shape = tuple(int(size) for size in reversed(first.shape))
        data = make_model.tensor_data(model, first.name, shape, first.tensor_type, seed=0)
        with path.open("r+b") as file:
            for tensor in tensors:
                file.seek(tensor.data_offset)
                file.write(data.data)

    with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), make_model.MOST_WRITERS)) as pool:
        list(pool.map(write_copies, alike.values()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("name", choices=MODELS, metavar="MODEL", help=", ".join(MODELS))
    parser.add_argument("out", type=Path)
    parser.add_argument("--type", choices=make_model.TYPES, help="store every matrix in this type")
    arguments = parser.parse_args()
    model = model_of(arguments.name, arguments.type)
    description = make_model.write(arguments.name, model, arguments.out, sparse=True, seed=0)
    fill(model, arguments.out)
    print(description)


if __name__ == "__main__":
    main()
