"""The models and inputs that conformance.py judges, and the files that hold them."""

import hashlib
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from families import Family
from make_model import MODELS, PRESETS, TYPES, Model, shrink, write

BENCH = Path(__file__).resolve().parent
PRESET_FILES = ["make_model.py", "families.py", "relatives.py", "hybrids.py", "sparse.py"]
DEFAULT_GROUPS = ["types", "models", "families", "variants"]


@dataclass(frozen=True)
class Trained:
    """A model of real_model.py, quantized by llama.cpp."""

    source: str
    mix: str


@dataclass(frozen=True)
class Case:
    group: str
    name: str
    model: Model | Family | Trained
    tokens: int = 260
    # Only so many final positions are judged.
    rows: int = 260
    cache: str = "f16"
    step: int = 512
    # More flags of `sinter compile`.
    flags: str = ""

    def as_llama_cpp_reads_it(self) -> "Case":
        """The same weights in one file, with merged experts."""
        if not isinstance(self.model, Model):
            return self
        return replace(self, model=replace(self.model, shards=1, tensor_per_expert=False))


def select(patterns: list[str]) -> list[Case]:
    """Each pattern is a group, or a regular expression for whole names."""
    cases, chosen = all_cases(), []
    for pattern in patterns:
        found = [c for c in cases if c.group == pattern or re.fullmatch(pattern, c.name)]
        if not found:
            sys.exit(f"no group or case is called {pattern}")
        chosen += found
    return list(dict.fromkeys(chosen))


def all_cases() -> list[Case]:
    tiny = {name: shrink(model) for name, model in MODELS.items()}
    dense = replace(tiny["llama-3.2-1b"], layers=2, tied=False)
    sparse = replace(dense, experts=4, experts_used=2, ff=256, expert_ff=256)
    r1 = tiny["deepseek-r1"]
    variants = {
        "tensor-per-expert": replace(tiny["mixtral-8x7b"], tensor_per_expert=True),
        "three-shards": replace(tiny["qwen3-8b"], shards=3),
        "no-query-rank": replace(r1, q_rank=0, softmax_gating=True, expert_scale=1.0, experts_used=6),
        "expert-groups": replace(r1, expert_groups=4, experts_used=4),
        # So large a base keeps the biased numbers from turning, and a KV cache holds them exactly.
        "large-scores": replace(tiny["r1-distill-qwen-7b"], layers=2, score_bias=384.0, rope_base=1e30),
    }
    trained = {"smollm2": ("F16", "Q8_0", "Q4_K_M"), "gpt2": ("Q2_K", "Q4_K_M", "IQ4_XS")}
    # With tied random embeddings a wide model is certain of its own input, and every engine passes.
    wide = {name: replace(model, layers=2, shards=1, tied=False) for name, model in MODELS.items()}
    timed = [
        ("llama-3.2-1b", wide["llama-3.2-1b"], 512, 512),
        ("llama-3.2-1b-Q8_0", replace(wide["llama-3.2-1b"], mix="Q8_0"), 512, 512),
        ("llama-3.2-1b-IQ2_XXS", replace(wide["llama-3.2-1b"], mix="IQ2_XXS"), 512, 512),
        ("llama-3.2-1b-deep", wide["llama-3.2-1b"], 4608, 512),
        ("r1-distill-qwen-7b", wide["r1-distill-qwen-7b"], 512, 512),
        ("llama-3.1-8b", wide["llama-3.1-8b"], 512, 512),
        ("llama-3.1-8b-2048", wide["llama-3.1-8b"], 2048, 2048),
        ("llama-3.1-8b-deep", wide["llama-3.1-8b"], 8704, 2048),
        ("qwen3-30b-a3b", wide["qwen3-30b-a3b"], 512, 512),
        ("qwen3-30b-a3b-2048", wide["qwen3-30b-a3b"], 2048, 2048),
    ]
    crowded = replace(wide["llama-3.1-8b"], vocab=1024)
    cached = "--cpu-moe --op-offload --moe-cache-mib"
    # The wide cache holds four experts of each layer, where a token uses eight.
    offloaded = {
        "streamed": (tiny["qwen3-30b-a3b"], f"{cached} 0"),
        "cached": (tiny["kimi-k2"], f"{cached} 4"),
        "evicting": (replace(wide["qwen3-30b-a3b"], experts=32, vocab=1024), f"{cached} 24"),
        "dense": (tiny["llama-3.1-8b"], "-ngl 1 --op-offload"),
        "whole-layers": (tiny["mixtral-8x7b"], "-ngl 2 -nkvo --op-offload"),
    }
    return [
        *(Case("batches", f"batch-{step}", crowded, step=step, flags="-np 128") for step in (64, 128)),
        *(Case("offload", f"offload-{name}", m, flags=flags) for name, (m, flags) in offloaded.items()),
        *(Case("timed", f"timed-{name}", m, tokens, rows=64, step=step) for name, m, tokens, step in timed),
        *(Case("types", kind, replace(dense, mix=kind)) for kind in TYPES),
        *(Case("models", name, model) for name, model in tiny.items()),
        # So many tokens go around the ring of a sliding KV cache.
        *(
            Case("families", name, family.shrunk(), tokens=800)
            for name, family in PRESETS.items()
            if isinstance(family, Family)
        ),
        *(Case("variants", name, model) for name, model in variants.items()),
        *(Case("expert-types", f"experts-{kind}", replace(sparse, mix=kind)) for kind in TYPES),
        *(
            Case("long", f"long-{name}", replace(tiny[name], layers=2), tokens=5260)
            for name in ("llama-3.2-1b", "deepseek-r1")
        ),
        *(
            Case("caches", f"cache-{cache}-{name}", tiny[name], cache=cache)
            for cache in ("q8_0", "q4_0")
            for name in ("llama-3.2-1b", "qwen3-8b", "kimi-k2")
        ),
        *(Case("trained", f"{s}-{mix}", Trained(s, mix)) for s, mixes in trained.items() for mix in mixes),
        *(
            Case("trained-caches", f"cache-{cache}-smollm2", Trained("smollm2", "Q8_0"), cache=cache)
            for cache in ("q8_0", "q4_0")
        ),
    ]


def model_file(model: Model | Family | Trained, work: Path) -> Path:
    """Writes the model unless `work` has it, and returns its first shard."""
    if isinstance(model, Trained):
        return trained_file(model, work)
    sources = [(BENCH / name).read_text() for name in PRESET_FILES]
    folder = work / "models" / fingerprint(model, *sources)
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        partial = Path(tempfile.mkdtemp(dir=folder.parent))
        write("conformance", model, partial / "model.gguf", sparse=False, seed=0)
        partial.rename(folder)
    return min(folder.glob("*.gguf"))


def trained_file(model: Trained, work: Path) -> Path:
    path = work / "models" / f"{model.source}-{model.mix}.gguf"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial")
        if model.mix == "F16":
            script("real_model.py", model.source, partial)
        else:
            script(
                "peer.py", "quantize", trained_file(Trained(model.source, "F16"), work), partial, model.mix
            )
        partial.rename(path)
    return path


def token_ids(case: Case, work: Path) -> list[int]:
    """Prose for a trained model, and noise for the others."""
    if not isinstance(case.model, Trained):
        return list(map(int, np.random.default_rng(0).integers(3, case.model.vocab, case.tokens)))
    with tempfile.NamedTemporaryFile("w") as text:
        text.write(" ".join((BENCH.parent / "LICENSE-APACHE").read_text().split()))
        text.flush()
        ids = script("peer.py", "tokenize", model_file(case.model, work), text.name).split()
    return [int(word) for word in ids[: case.tokens]]


def fingerprint(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def script(name: str, *arguments: str | Path) -> str:
    return subprocess.check_output([sys.executable, BENCH / name, *arguments], text=True)
