"""Presets for make_model.py of the models with sparse attention. None has its MTP block."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from families import Family, Floats, Keys, Qwen35, Shapes
from gguf import GGMLQuantizationType as T
from hybrids import KimiLinear, Latent
from relatives import SigmoidExperts

STREAMS = 4
INDEXER_DIM = 128
# The positions that a pooled key stands for.
BLOCK = 4


@dataclass(frozen=True, kw_only=True)
class Indexed(Family):
    indexer_heads: int
    top_k: int = 2048

    def shrunk(self) -> Self:
        return replace(super().shrunk(), top_k=self.top_k // 8)

    def keys(self) -> Keys:
        return super().keys() | {
            "attention.indexer.head_count": self.indexer_heads,
            "attention.indexer.key_length": INDEXER_DIM,
            "attention.indexer.top_k": self.top_k,
        }

    def storage(self, name: str) -> T | None:
        return T.F32 if name.endswith(("_ape.weight", "_fn.weight")) else super().storage(name)

    def indexer_queries(self, rank: int) -> Shapes:
        return {
            "indexer.attn_q_b": (self.indexer_heads * INDEXER_DIM, rank),
            "indexer.proj": (self.indexer_heads, self.width),
        }

    def indexer(self, rank: int) -> Shapes:
        norm: Shapes = dict.fromkeys(("indexer.k_norm", "indexer.k_norm.bias"), (INDEXER_DIM,))
        return self.indexer_queries(rank) | {"indexer.attn_k": (INDEXER_DIM, self.width)} | norm

    def pool(self, stem: str, columns: int, stride: int) -> Shapes:
        return {f"{stem}_gate": (columns, self.width), f"{stem}_ape": (stride, columns)}


@dataclass(frozen=True, kw_only=True)
class Balanced(Family):
    """Several residual streams, under manifold-constrained hyper-connections."""

    def keys(self) -> Keys:
        return super().keys() | {
            "hyper_connection.count": STREAMS,
            "hyper_connection.sinkhorn_iterations": 20,
            "hyper_connection.epsilon": 1e-6,
            "swiglu_clamp_exp": 10.0,
        }

    def mixer(self, stem: str, parts: int = 3, logits: int = STREAMS * (2 + STREAMS)) -> Shapes:
        return {
            f"{stem}_fn": (logits, STREAMS * self.width),
            f"{stem}_base": (logits,),
            f"{stem}_scale": (parts,),
        }


@dataclass(frozen=True, kw_only=True)
class DeepSeek32(Indexed, Latent):
    arch: str = "deepseek32"
    pre: str = "deepseek-v3"
    yarn: float = 0.0
    # Whether only every fourth layer after the second has an indexer.
    shares: bool = False

    def chooses(self, index: int) -> bool:
        return not self.shares or index < 2 or index % 4 == 2

    def keys(self) -> Keys:
        yarn: Keys = {
            "rope.scaling.type": "yarn",
            "rope.scaling.factor": self.yarn,
            "rope.scaling.original_context_length": 4096,
            "rope.scaling.yarn_log_multiplier": 0.1,
        }
        types: Keys = {"attention.indexer.types": [self.chooses(i) for i in range(self.layers)]}
        return super().keys() | (yarn if self.yarn else {}) | (types if self.shares else {})

    def layer(self, index: int) -> Shapes:
        attention = self.latent_attention() | (self.indexer(self.query_rank) if self.chooses(index) else {})
        return self.norms("attn_norm", "ffn_norm") | attention | self.feed_forward(index)


@dataclass(frozen=True, kw_only=True)
class Glm5Next(Indexed, Balanced, KimiLinear):
    arch: str = "glm5-next"
    pre: str = "glm4"

    def keys(self) -> Keys:
        return super().keys() | {"attention.indexer.kpool": BLOCK, "kda.gate_lower_bound": -5.0}

    def layer(self, index: int) -> Shapes:
        shapes = super().layer(index) | self.mixer("hc_attn") | self.mixer("hc_ffn")
        if index not in self.attention_layers:
            return shapes | {"ssm_a": (self.heads,)}
        return shapes | self.indexer(self.query_rank) | self.pool("indexer_compressor", INDEXER_DIM, BLOCK)


@dataclass(frozen=True, kw_only=True)
class DeepSeek4(Indexed, Balanced, SigmoidExperts):
    arch: str = "deepseek4"
    pre: str = "deepseek-v3"
    dense_layers: int = 0
    rank: int = 1024
    groups: int = 8
    hashed_layers: int = 3

    def shrunk(self) -> Self:
        return replace(super().shrunk(), heads=4, kv_heads=1, rank=256, groups=2, hashed_layers=1)

    def stride(self, index: int) -> int:
        return 0 if index < 2 else 128 if index % 2 else BLOCK

    def keys(self) -> Keys:
        return super().keys() | {
            "expert_gating_func": 4,
            "hash_layer_count": self.hashed_layers,
            "attention.q_lora_rank": self.rank,
            "attention.output_group_count": self.groups,
            "attention.output_lora_rank": self.rank,
            "attention.compress_ratios": [self.stride(i) for i in range(self.layers)],
            "attention.compress_rope_freq_base": 160000.0,
            "rope.dimension_count": 64,
            "rope.scaling.type": "yarn",
            "rope.scaling.factor": 16.0,
            "rope.scaling.original_context_length": 65536,
        }

    def outside_layers(self) -> Shapes:
        return super().outside_layers() | self.mixer("output_hc", 1, STREAMS)

    def layer(self, index: int) -> Shapes:
        size, rank, stride = self.head_dim, self.rank, self.stride(index)
        shapes = self.norms("attn_norm", "ffn_norm") | self.mixer("hc_attn") | self.mixer("hc_ffn")
        shapes |= self.feed_forward(index) | {
            "attn_sinks": (self.heads,),
            "attn_q_a": (rank, self.width),
            "attn_q_a_norm": (rank,),
            "attn_q_b": (self.heads * size, rank),
            "attn_kv": (size, self.width),
            "attn_kv_a_norm": (size,),
            "attn_output_a": (self.groups * rank, self.heads * size // self.groups),
            "attn_output_b": (self.width, self.groups * rank),
        }
        if index < self.hashed_layers:
            del shapes["exp_probs_b.bias"]
            shapes["ffn_gate_tid2eid"] = (self.vocab, self.experts_used)
        if stride:
            shapes |= self.compressor("attn_compressor", size, stride)
        if stride == BLOCK:
            shapes |= self.indexer_queries(rank) | self.compressor("indexer_compressor", INDEXER_DIM, stride)
        return shapes

    def compressor(self, stem: str, size: int, stride: int) -> Shapes:
        columns = 2 * size if stride == BLOCK else size
        return {f"{stem}_kv": (columns, self.width), f"{stem}_norm": (size,)} | self.pool(
            stem, columns, stride
        )

    def storage(self, name: str) -> T | None:
        return T.I32 if "tid2eid" in name else super().storage(name)

    def values(self, name: str, noise: Floats) -> Floats | None:
        if "tid2eid" in name:  # a run of experts from a random one on
            first = np.floor(np.abs(noise[:, :1]) * 1e6)
            return np.asarray((first + np.arange(self.experts_used)) % self.experts, np.float64)
        return super().values(name, noise)


@dataclass(frozen=True, kw_only=True)
class Qwen4Exp(Indexed, Qwen35):
    arch: str = "qwen4exp"
    pre: str = "qwen35"
    low_rank: int = 320
    ngram_heads: int = 16
    ngram_dim: int = 160
    # Of each head.
    ngram_rows: int = 20_000_003

    def shrunk(self) -> Self:
        return replace(super().shrunk(), low_rank=64, ngram_dim=32, ngram_rows=1009)

    def keys(self) -> Keys:
        return super().keys() | {
            "hyper_connection.count": STREAMS,
            "hyper_connection.low_rank": self.low_rank,
            "attention.compress_ratios": [BLOCK * (i % 4 == 3) for i in range(self.layers)],
            "embedding_length_per_layer_input": self.ngram_dim,
            "ple.layers": [1],
            "ple.ngram_size": 3,
            "ple.heads_per_ngram": self.ngram_heads // 2,
            "ple.conv_kernel": 4,
            "ple.eos_token_id": 2,
            "ple.layer_multipliers": np.array([0x9E3779B97F4B, 0x85EBCA77C2B3, 0xC2B2AE3D27D5], np.uint64),
            "ple.head_offsets": np.arange(self.ngram_heads, dtype=np.uint64) * self.ngram_rows,
            "ple.head_vocab_sizes": np.full(self.ngram_heads, self.ngram_rows, np.uint64),
        }

    def outside_layers(self) -> Shapes:
        shapes = super().outside_layers() | self.mixer("output_hc")
        del shapes["output_norm"]
        return shapes | {"per_layer_token_embd": (self.ngram_heads * self.ngram_rows, self.ngram_dim)}

    def layer(self, index: int) -> Shapes:
        shapes, wide = super().layer(index), STREAMS * self.width
        del shapes["attn_norm"], shapes["post_attention_norm"]
        for stem in ("hc_attn", "hc_ffn"):
            shapes |= self.mixer(stem) | {f"{stem}_inject": (STREAMS, wide)}
        if index % 4 == 3:
            shapes |= dict.fromkeys(("indexer.q_norm", "indexer.k_norm"), (INDEXER_DIM,))
            shapes["indexer.q_proj"] = (self.indexer_heads * INDEXER_DIM, self.width)
            shapes["indexer.k_proj"] = (INDEXER_DIM, self.width)
        if index == 1:
            columns = self.ngram_heads * self.ngram_dim
            shapes |= {f"ple_norm_{part}": (wide,) for part in ("key", "query", "conv")}
            shapes |= {"ple_key": (wide, columns), "ple_value": (self.width, columns)}
            shapes |= {"ple_conv1d": (wide, 4)}
        return shapes

    def mixer(self, stem: str) -> Shapes:
        wide, rank = STREAMS * self.width, self.low_rank
        return {f"{stem}_norm": (wide,), f"{stem}_down": (rank, wide), f"{stem}_up": (wide, rank)}

    def storage(self, name: str) -> T | None:
        return T.F32 if "ple_conv1d" in name else super().storage(name)


SPARSE: dict[str, Family] = {
    "deepseek-v3.2": DeepSeek32(
        layers=61,
        width=7168,
        ff=18432,
        heads=128,
        kv_heads=1,
        head_dim=128,
        vocab=129280,
        experts=256,
        experts_used=8,
        expert_ff=2048,
        dense_layers=3,
        expert_scale=2.5,
        query_rank=1536,
        indexer_heads=64,
        yarn=40.0,
        mix="UD-Q2_K_XL",
    ),
    "glm-5.2": DeepSeek32(
        arch="glm-dsa",
        pre="glm4",
        layers=78,
        width=6144,
        ff=12288,
        heads=64,
        kv_heads=1,
        head_dim=192,
        value_dim=256,
        vocab=154880,
        experts=256,
        experts_used=8,
        expert_ff=2048,
        dense_layers=3,
        expert_scale=2.5,
        query_rank=2048,
        indexer_heads=32,
        shares=True,
        mix="UD-Q2_K_XL",
    ),
    "glm-5.3-flash": Glm5Next(
        layers=45,
        width=4096,
        ff=12288,
        heads=64,
        kv_heads=1,
        head_dim=256,
        value_dim=256,
        rotated=0,
        vocab=154880,
        experts=288,
        experts_used=8,
        expert_ff=2048,
        dense_layers=3,
        expert_scale=2.5,
        query_rank=1536,
        indexer_heads=32,
        attention_layers=tuple(range(3, 45, 4)),
    ),
    "deepseek-v4-flash": DeepSeek4(
        layers=43,
        width=4096,
        ff=2048,
        heads=64,
        kv_heads=1,
        head_dim=512,
        vocab=129280,
        window=128,
        experts=256,
        experts_used=6,
        expert_ff=2048,
        expert_scale=1.5,
        indexer_heads=64,
        top_k=512,
    ),
    "qwen3.8-flash-next": Qwen4Exp(
        layers=48,
        width=2560,
        ff=640,
        heads=24,
        kv_heads=2,
        head_dim=256,
        vocab=248320,
        state_heads=48,
        experts=512,
        experts_used=10,
        expert_ff=640,
        indexer_heads=4,
    ),
}
