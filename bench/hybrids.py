"""Presets for make_model.py that mix attention with Kimi Delta Attention, Mamba-2 or short convolutions."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from families import Family, Floats, Keys, Shapes
from gguf import GGMLQuantizationType as T
from relatives import SigmoidExperts

TAPS = 4


@dataclass(frozen=True, kw_only=True)
class Hybrid(Family):
    attention_layers: tuple[int, ...]

    def shrunk(self) -> Self:
        return replace(super().shrunk(), attention_layers=(2,))

    def keys(self) -> Keys:
        kv_heads = [self.kv_heads * (i in self.attention_layers) for i in range(self.layers)]
        return super().keys() | {"attention.head_count_kv": kv_heads}

    def storage(self, name: str) -> T | None:
        is_small = "conv1d" in name or name.endswith((".conv.weight", ".ssm_a", ".ssm_d", "ssm_norm.weight"))
        return T.F32 if is_small else super().storage(name)

    def values(self, name: str, noise: Floats) -> Floats | None:
        if name.endswith(".ssm_a"):  # memories of a few tokens to a few hundred
            return -np.geomspace(0.005, 0.5, noise.size)
        if name.endswith((".ssm_d", "ssm_norm.weight")):
            return 0.5 * (1 + 0.1 * noise)
        return super().values(name, noise)


@dataclass(frozen=True, kw_only=True)
class Latent(SigmoidExperts):
    """Latent attention. `head_dim` is the part of a key that derives from the latent."""

    rank: int = 512
    query_rank: int = 0
    rotated: int = 64
    value_dim: int = 128

    def shrunk(self) -> Self:
        small = super().shrunk()
        return replace(small, heads=4, kv_heads=1, dense_layers=1, query_rank=min(self.query_rank, 256))

    def keys(self) -> Keys:
        ranked: Keys = {"attention.q_lora_rank": self.query_rank} if self.query_rank else {}
        own: Keys = {
            "attention.kv_lora_rank": self.rank,
            "attention.key_length": self.rank + self.rotated,
            "attention.value_length": self.rank,
            "attention.key_length_mla": self.head_dim + self.rotated,
            "attention.value_length_mla": self.value_dim,
            "rope.dimension_count": self.rotated,
        }
        return super().keys() | own | ranked

    def latent_attention(self) -> Shapes:
        queries, rank = self.heads * (self.head_dim + self.rotated), self.query_rank
        ranked = {"attn_q_a": (rank, self.width), "attn_q_a_norm": (rank,), "attn_q_b": (queries, rank)}
        return {
            **(ranked if rank else {"attn_q": (queries, self.width)}),
            "attn_kv_a_mqa": (self.rank + self.rotated, self.width),
            "attn_kv_a_norm": (self.rank,),
            "attn_k_b": (self.heads, self.rank, self.head_dim),
            "attn_v_b": (self.heads, self.value_dim, self.rank),
            "attn_output": (self.width, self.heads * self.value_dim),
        }


@dataclass(frozen=True, kw_only=True)
class KimiLinear(Hybrid, Latent):
    arch: str = "kimi-linear"
    pre: str = "kimi-k2"
    state_dim: int = 128

    def keys(self) -> Keys:
        return super().keys() | {"ssm.conv_kernel": TAPS, "kda.head_dim": self.state_dim}

    def layer(self, index: int) -> Shapes:
        mixer = self.latent_attention() if index in self.attention_layers else self.delta_attention()
        return self.norms("attn_norm", "ffn_norm") | mixer | self.feed_forward(index)

    def delta_attention(self) -> Shapes:
        size, inner = self.state_dim, self.heads * self.state_dim
        return {
            **self.attention(size, self.heads),
            **{f"ssm_conv1d_{part}": (inner, 1, TAPS) for part in "qkv"},
            **{f"ssm_{gate}_a": (size, self.width) for gate in "fg"},
            **{f"ssm_{gate}_b": (inner, size) for gate in "fg"},
            "ssm_beta": (self.heads, self.width),
            "ssm_dt.bias": (inner,),
            "ssm_a": (self.heads, 1),
            "ssm_norm": (size,),
        }


@dataclass(frozen=True, kw_only=True)
class GraniteHybrid(Hybrid):
    arch: str = "granitehybrid"
    pre: str = "dbrx"
    tied: bool = True
    shared_ff: int
    state_size: int = 128
    state_head_dim: int = 64

    def shrunk(self) -> Self:
        # With its tied and magnified embedding, every token would predict itself.
        return replace(super().shrunk(), ff=256, tied=False)

    def keys(self) -> Keys:
        return super().keys() | {
            "embedding_scale": 12.0,
            "residual_scale": 0.22,
            "logit_scale": 6.0,
            "attention.scale": 1 / self.head_dim,
            "rope.scaling.finetuned": False,
            "expert_shared_feed_forward_length": self.shared_ff,
            "ssm.conv_kernel": TAPS,
            "ssm.state_size": self.state_size,
            "ssm.group_count": 1,
            "ssm.inner_size": 2 * self.width,
            "ssm.time_step_rank": 2 * self.width // self.state_head_dim,
        }

    def layer(self, index: int) -> Shapes:
        has_attention = index in self.attention_layers
        mixer = self.attention(self.head_dim, self.kv_heads) if has_attention else self.mamba()
        experts = self.routed() | self.gated("_shexp", self.shared_ff)
        return self.norms("attn_norm", "ffn_norm") | mixer | experts

    def mamba(self) -> Shapes:
        inner = 2 * self.width
        heads, channels = inner // self.state_head_dim, inner + 2 * self.state_size
        return {
            "ssm_in": (inner + channels + heads, self.width),
            "ssm_conv1d": (channels, TAPS),
            "ssm_conv1d.bias": (channels,),
            "ssm_dt.bias": (heads,),
            "ssm_a": (heads, 1),
            "ssm_d": (heads, 1),
            "ssm_norm": (1, inner),
            "ssm_out": (self.width, inner),
        }


@dataclass(frozen=True, kw_only=True)
class Lfm2(Hybrid):
    arch: str = "lfm2"
    pre: str = "lfm2"
    tied: bool = True
    taps: int = 3

    def keys(self) -> Keys:
        return super().keys() | {"rope.freq_base": 1e6, "shortconv.l_cache": self.taps}

    def outside_layers(self) -> Shapes:
        return {"token_embd": (self.vocab, self.width), "token_embd_norm": (self.width,)}

    def layer(self, index: int) -> Shapes:
        head_norms: Shapes = dict.fromkeys(("attn_q_norm", "attn_k_norm"), (self.head_dim,))
        attention = self.attention(self.head_dim, self.kv_heads) | head_norms
        convolution: Shapes = {
            "shortconv.in_proj": (3 * self.width, self.width),
            "shortconv.conv": (self.width, self.taps),
            "shortconv.out_proj": (self.width, self.width),
        }
        mixer = attention if index in self.attention_layers else convolution
        return self.norms("attn_norm", "ffn_norm") | mixer | self.gated("", self.ff)


HYBRIDS: dict[str, Family] = {
    "kimi-linear-48b-a3b": KimiLinear(
        layers=27,
        width=2304,
        ff=9216,
        heads=32,
        kv_heads=1,
        head_dim=128,
        vocab=163840,
        experts=256,
        experts_used=8,
        expert_ff=1024,
        expert_scale=2.446,
        attention_layers=(3, 7, 11, 15, 19, 23, 26),
    ),
    "granite-4.0-h-tiny": GraniteHybrid(
        layers=40,
        width=1536,
        ff=512,
        heads=12,
        kv_heads=4,
        head_dim=128,
        vocab=100352,
        experts=64,
        experts_used=6,
        expert_ff=512,
        shared_ff=1024,
        attention_layers=(5, 15, 25, 35),
    ),
    "lfm2-1.2b": Lfm2(
        layers=16,
        width=2048,
        ff=8192,
        heads=32,
        kv_heads=8,
        head_dim=64,
        vocab=65536,
        attention_layers=(2, 5, 8, 10, 12, 14),
    ),
}
