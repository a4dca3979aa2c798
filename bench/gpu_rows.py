"""What gpu.py measures, with llama.cpp's recorded tokens per second on an H100 80GB HBM3."""

from dataclasses import dataclass

from batch_sweep import MOST_SEQUENCES

LONG_CONTEXT = 69632


@dataclass(frozen=True)
class Plan:
    """A model of timing_model.py, and what it is compiled for."""

    model: str
    weight_type: str | None = None
    context: int = 2048
    sequences: int = 1
    kv_type: str = "f16"

    def model_file(self) -> str:
        return f"{self.model}-{self.weight_type}.gguf" if self.weight_type else f"{self.model}.gguf"

    def file(self) -> str:
        return f"{self.model_file()}-{self.context}-{self.sequences}-{self.kv_type}.plan"

    def flags(self) -> list[str]:
        limits = f"-ub 2048 -c {self.context} -np {self.sequences} -ctk {self.kv_type} -ctv {self.kv_type}"
        # With -ngl all, a GPU that lacks the memory is an error, and no layer runs on the host.
        return f"--target cuda -ngl all --weights external --spec-type none {limits}".split()


@dataclass(frozen=True)
class Row:
    """Prefill of so many tokens, or decode if that is 0."""

    model: str
    recorded: int | None = None
    prefill: int = 0
    depth: int = 0
    sequences: int = 1
    weight_type: str | None = None
    kv_type: str = "f16"

    def plan(self) -> Plan:
        context = LONG_CONTEXT if self.depth else Plan.context
        sequences = MOST_SEQUENCES if self.sequences > 1 else 1
        return Plan(self.model, self.weight_type, context, sequences, self.kv_type)

    def label(self) -> str:
        words = [f"prefill {self.prefill}" if self.prefill else "decode"]
        words += [f"at depth {self.depth}"] if self.depth else []
        words += [f"of {self.sequences} sequences"] if self.sequences > 1 else []
        words += [f"as {self.weight_type}"] if self.weight_type else []
        words += [f"with {self.kv_type} KV"] if self.kv_type != "f16" else []
        return " ".join(words)


def one_sequence(model: str, *recorded: int | None) -> list[Row]:
    """Decode, prefill of 512 tokens, and prefill of 2,048."""
    figures = recorded or (None, None, None)
    return [Row(model, figure, prefill) for figure, prefill in zip(figures, (0, 512, 2048), strict=True)]


LLAMA = "llama-3.1-8b"
LLAMA_SEQUENCES = {2: 441, 4: 954, 8: 1838, 32: 3339, 64: 4353, 128: 4988}
LLAMA_TYPES = {"Q8_0": 226, "IQ4_XS": 324, "IQ2_XXS": 300}
MAIN = [
    *one_sequence("llama-3.2-1b", 901, 42910, None),
    *one_sequence("r1-distill-qwen-7b", 267, 10811, None),
    *one_sequence(LLAMA, 267, 10318, 10378),
    *one_sequence("qwen3.5-9b"),
    *one_sequence("qwen3.5-27b-mtp", 81, None, 2952),
    *one_sequence("qwen3-30b-a3b", 296, 9693, 12666),
    *one_sequence("qwen3.5-35b-a3b-mtp", 247, None, 11992),
    *one_sequence("kimi-k2-4-layers", 701, 16138, None),
    *(Row(LLAMA, recorded, sequences=count) for count, recorded in LLAMA_SEQUENCES.items()),
    Row(LLAMA, 233, depth=8192),
    Row(LLAMA, 122, depth=65536),
    Row(LLAMA, depth=65536, kv_type="q8_0"),
    Row(LLAMA, 8426, prefill=512, depth=8192),
    Row(LLAMA, 3840, prefill=2048, depth=65536),
    *(Row(LLAMA, recorded, weight_type=name) for name, recorded in LLAMA_TYPES.items()),
]

OTHER_MODELS = [
    "gemma-3-4b",
    "gemma-4-e2b",
    "gemma-4-26b-a4b",
    "gpt-oss-20b",
    "granite-4.0-h-tiny",
    "lfm2-1.2b",
    "phi-4-mini",
    "qwen3.5-0.8b",
]
SPARSE_MODELS = ["deepseek-v3.2", "deepseek-v4-flash", "glm-5.2", "glm-5.3-flash", "qwen3.8-flash-next"]

TABLES = {
    "main": MAIN,
    "architectures": [row for model in OTHER_MODELS for row in one_sequence(model)],
    "sparse": [
        Row(f"{model}-small", prefill=prefill, depth=depth)
        for model in SPARSE_MODELS
        for prefill in (0, 2048)
        for depth in (2048, 65536)
    ],
}
