"""Presets for make_model.py of the families whose layers differ from Llama's: Phi, Gemma, gpt-oss
and Qwen 3.5. Each class lists the keys and tensors of one architecture."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from gguf import GGMLQuantizationType as T
from numpy.typing import NDArray

# Outermost dimension first. A name that is not a bias or a scale gets ".weight".
Shapes = dict[str, tuple[int, ...]]
Keys = dict[str, int | float | str | list[int] | list[bool] | NDArray[np.uint64]]
Floats = NDArray[np.float64]


@dataclass(frozen=True, kw_only=True)
class Family:
    arch: str
    layers: int
    width: int
    ff: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab: int
    pre: str = "default"
    tied: bool = False
    window: int = 0
    experts: int = 0
    experts_used: int = 0
    expert_ff: int = 0
    mix: str = "Q4_K_M"
    shards: int = 1

    def shrunk(self) -> Self:
        """Keep head sizes, grouping and routing; cut everything else."""
        return replace(
            self,
            layers=4,
            width=512,
            ff=768,
            heads=2 * self.heads // self.kv_heads,
            kv_heads=2,
            vocab=1024,
            window=min(self.window, 100),
            experts=min(self.experts, 16),
            expert_ff=min(self.expert_ff, 256),
        )

    def keys(self) -> Keys:
        keys: Keys = {
            "block_count": self.layers,
            "context_length": 131072,
            "embedding_length": self.width,
            "feed_forward_length": self.ff,
            "attention.head_count": self.heads,
            "attention.head_count_kv": self.kv_heads,
            "attention.key_length": self.head_dim,
            "attention.value_length": self.head_dim,
            "attention.layer_norm_rms_epsilon": 1e-6,
            "attention.sliding_window": self.window,
            "expert_count": self.experts,
            "expert_used_count": self.experts_used,
            "expert_feed_forward_length": self.expert_ff,
        }
        return {key: value for key, value in keys.items() if value != 0}

    def tensors(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        layers = {
            f"blk.{i}.{name}": shape for i in range(self.layers) for name, shape in self.layer(i).items()
        }
        for name, shape in (self.outside_layers() | layers).items():
            yield name + ("" if name.endswith((".bias", ".scale", ".ssm_a", ".ssm_d")) else ".weight"), shape

    def storage(self, name: str) -> T | None:
        """The type of a matrix that does not follow the mix."""
        return T.F32 if name.endswith((".bias", "ssm_conv1d.weight")) else None

    def values(self, name: str, noise: Floats) -> Floats | None:
        """The values of a float32 tensor that needs other than the usual, from standard normal noise."""
        return 0.1 * noise if name.endswith(".bias") else None

    def outside_layers(self) -> Shapes:
        table = (self.vocab, self.width)
        return {"token_embd": table, "output_norm": (self.width,)} | ({} if self.tied else {"output": table})

    def layer(self, index: int) -> Shapes:
        raise NotImplementedError

    def attention(self, head_dim: int, kv_heads: int) -> Shapes:
        q, kv = self.heads * head_dim, kv_heads * head_dim
        return {
            "attn_q": (q, self.width),
            "attn_k": (kv, self.width),
            "attn_v": (kv, self.width),
            "attn_output": (self.width, q),
        }

    def gated(self, suffix: str, ff: int, *outer: int) -> Shapes:
        return {
            f"ffn_gate{suffix}": (*outer, ff, self.width),
            f"ffn_up{suffix}": (*outer, ff, self.width),
            f"ffn_down{suffix}": (*outer, self.width, ff),
        }

    def routed(self) -> Shapes:
        return {"ffn_gate_inp": (self.experts, self.width)} | self.gated(
            "_exps", self.expert_ff, self.experts
        )

    def norms(self, *names: str) -> Shapes:
        return dict.fromkeys(names, (self.width,))


@dataclass(frozen=True, kw_only=True)
class Phi3(Family):
    arch: str = "phi3"
    rotated: int = 96
    original_context: int = 4096

    def shrunk(self) -> Self:
        small = super().shrunk()
        heads = 6 if self.heads > self.kv_heads else 8
        kv_heads = heads * self.kv_heads // self.heads
        return replace(
            small, heads=heads, kv_heads=kv_heads, width=heads * self.head_dim, original_context=128
        )

    def keys(self) -> Keys:
        return super().keys() | {
            "rope.dimension_count": self.rotated,
            "rope.scaling.original_context_length": self.original_context,
            "rope.scaling.attn_factor": 1.19,
        }

    def outside_layers(self) -> Shapes:
        factors: Shapes = dict.fromkeys(("rope_factors_long", "rope_factors_short"), (self.rotated // 2,))
        return super().outside_layers() | factors

    def layer(self, index: int) -> Shapes:
        return self.norms("attn_norm", "ffn_norm") | {
            "attn_qkv": ((self.heads + 2 * self.kv_heads) * self.head_dim, self.width),
            "attn_output": (self.width, self.width),
            "ffn_up": (2 * self.ff, self.width),
            "ffn_down": (self.width, self.ff),
        }

    def values(self, name: str, noise: Floats) -> Floats | None:
        if name.startswith("rope_factors"):
            return np.geomspace(1, 64 if "long" in name else 3, len(noise))
        return None


@dataclass(frozen=True, kw_only=True)
class Gemma(Family):
    tied: bool = True
    period: int = 6

    def shrunk(self) -> Self:
        return replace(super().shrunk(), period=2)

    def keys(self) -> Keys:
        keys = super().keys()
        if self.arch == "gemma2":
            return keys | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 30.0}
        return keys | {
            "attention.sliding_window_pattern": self.period,
            "rope.freq_base": 1e6,
            "rope.scaling.type": "linear",
            "rope.scaling.factor": 8.0,
        }

    def layer(self, index: int) -> Shapes:
        return self.block(self.head_dim, self.kv_heads, self.ff)

    def block(self, head_dim: int, kv_heads: int, ff: int) -> Shapes:
        norms = self.norms("attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm")
        if self.arch != "gemma2":
            norms |= dict.fromkeys(("attn_q_norm", "attn_k_norm"), (head_dim,))
        return norms | self.attention(head_dim, kv_heads) | self.gated("", ff)

    def values(self, name: str, noise: Floats) -> Floats | None:
        # The layers must outweigh the scaled embedding, or every token would predict itself.
        if name.endswith(("post_attention_norm.weight", "post_ffw_norm.weight", "post_norm.weight")):
            return (20 if name.startswith("blk.0.") else 8) * (1 + 0.1 * noise)
        return None


@dataclass(frozen=True, kw_only=True)
class Gemma4(Gemma):
    arch: str = "gemma4"
    vocab: int = 262144
    head_dim: int = 256
    full_head_dim: int = 512
    # If it is given, layers without a window have so many key heads, which are their values too.
    full_kv_heads: int = 0
    shared_layers: int = 0
    doubles_shared_ff: bool = False
    per_layer: int = 0

    def shrunk(self) -> Self:
        small = replace(super().shrunk(), heads=4, full_kv_heads=min(self.full_kv_heads, 1))
        return replace(small, layers=6, shared_layers=2) if self.shared_layers else small

    def slides(self, index: int) -> bool:
        return (index + 1) % self.period != 0

    def shares(self, index: int) -> bool:
        return index >= self.layers - self.shared_layers

    def layer_ff(self, index: int) -> int:
        return self.ff * (2 if self.doubles_shared_ff and self.shares(index) else 1)

    def layer_kv_heads(self, index: int) -> int:
        return self.kv_heads if self.slides(index) else self.full_kv_heads or self.kv_heads

    def keys(self) -> Keys:
        layers = range(self.layers)
        return Family.keys(self) | {
            "feed_forward_length": [self.layer_ff(i) for i in layers],
            "attention.head_count_kv": [self.layer_kv_heads(i) for i in layers],
            "attention.sliding_window_pattern": [self.slides(i) for i in layers],
            "attention.shared_kv_layers": self.shared_layers,
            "embedding_length_per_layer_input": self.per_layer,
            "final_logit_softcapping": 30.0,
            "rope.freq_base": 1e6,
            "rope.freq_base_swa": 1e4,
            **{
                key + suffix: size
                for key in ("attention.key_length", "attention.value_length", "rope.dimension_count")
                for suffix, size in (("", self.full_head_dim), ("_swa", self.head_dim))
            },
        }

    def outside_layers(self) -> Shapes:
        shapes = super().outside_layers() | {"rope_freqs": (self.full_head_dim // 2,)}
        if self.per_layer:
            shapes["per_layer_token_embd"] = (self.vocab, self.layers * self.per_layer)
            shapes["per_layer_model_proj"] = (self.layers * self.per_layer, self.width)
            shapes["per_layer_proj_norm"] = (self.per_layer,)
        return shapes

    def layer(self, index: int) -> Shapes:
        head_dim = self.head_dim if self.slides(index) else self.full_head_dim
        shapes = self.block(head_dim, self.layer_kv_heads(index), self.layer_ff(index))
        shapes["layer_output_scale"] = (1,)
        if self.full_kv_heads and not self.slides(index):
            del shapes["attn_v"]
        if self.per_layer:
            shapes |= {"inp_gate": (self.per_layer, self.width), "proj": (self.width, self.per_layer)}
            shapes |= self.norms("post_norm")
        if self.experts:
            shapes |= self.norms("ffn_gate_inp.scale", "pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2")
            shapes |= {
                "ffn_gate_inp": (self.experts, self.width),
                "ffn_gate_up_exps": (self.experts, 2 * self.expert_ff, self.width),
                "ffn_down_exps": (self.experts, self.width, self.expert_ff),
                "ffn_down_exps.scale": (self.experts,),
            }
        return shapes

    def values(self, name: str, noise: Floats) -> Floats | None:
        gain = 1 + 0.1 * noise
        if name == "rope_freqs.weight":  # only the first quarter of the pairs turns
            return np.where(np.arange(len(noise)) < len(noise) // 4, 1, 1e30)
        if name.endswith("attn_k_norm.weight"):  # scores have no scale of their own
            return gain / math.sqrt(len(noise))
        if name.endswith("ffn_gate_inp.scale"):
            return gain * math.sqrt(len(noise))
        if name.endswith(("ffn_down_exps.scale", "layer_output_scale.weight")):
            return gain
        return super().values(name, noise)


@dataclass(frozen=True, kw_only=True)
class GptOss(Family):
    arch: str = "gpt-oss"
    mix: str = "MXFP4_MOE"

    def shrunk(self) -> Self:
        return replace(super().shrunk(), width=576, expert_ff=320)

    def keys(self) -> Keys:
        return super().keys() | {
            "rope.freq_base": 150000.0,
            "rope.scaling.type": "yarn",
            "rope.scaling.factor": 32.0,
            "rope.scaling.original_context_length": 4096,
        }

    def layer(self, index: int) -> Shapes:
        matrices = self.attention(self.head_dim, self.kv_heads) | self.routed()
        biases = {f"{name}.bias": shape[:-1] for name, shape in matrices.items()}
        return (
            self.norms("attn_norm", "post_attention_norm") | {"attn_sinks": (self.heads,)} | matrices | biases
        )

    def storage(self, name: str) -> T | None:
        published = T.MXFP4 if "_exps" in name else T.Q8_0
        own = super().storage(name)
        return published if own is None and self.mix == "MXFP4_MOE" else own

    def values(self, name: str, noise: Floats) -> Floats | None:
        if name.endswith("attn_sinks.weight"):
            return 3 + noise
        if name.endswith(("ffn_gate_exps.bias", "ffn_up_exps.bias")):  # a few reach the activation's limits
            return 0.5 * noise**3
        return super().values(name, noise)


@dataclass(frozen=True, kw_only=True)
class Qwen35(Family):
    arch: str = "qwen35"
    pre: str = "qwen35"
    vocab: int = 248320
    head_dim: int = 256
    state_heads: int = 32
    state_key_heads: int = 16
    state_dim: int = 128

    def shrunk(self) -> Self:
        state_heads = 2 * self.state_heads // self.state_key_heads
        return replace(super().shrunk(), heads=4, state_heads=state_heads, state_key_heads=2)

    def keys(self) -> Keys:
        shared: Keys = {"expert_shared_feed_forward_length": self.expert_ff} if self.experts else {}
        own: Keys = {
            "rope.freq_base": 1e7,
            "rope.dimension_count": 64,
            "rope.dimension_sections": [11, 11, 10, 0],
            "full_attention_interval": 4,
            "ssm.conv_kernel": 4,
            "ssm.state_size": self.state_dim,
            "ssm.group_count": self.state_key_heads,
            "ssm.time_step_rank": self.state_heads,
            "ssm.inner_size": self.state_heads * self.state_dim,
        }
        return super().keys() | own | shared

    def layer(self, index: int) -> Shapes:
        shapes = self.norms("attn_norm", "post_attention_norm")
        shapes |= self.gated_attention() if index % 4 == 3 else self.delta_net()
        if not self.experts:
            return shapes | self.gated("", self.ff)
        return (
            shapes | self.routed() | self.gated("_shexp", self.expert_ff) | self.norms("ffn_gate_inp_shexp")
        )

    def gated_attention(self) -> Shapes:
        shapes = self.attention(self.head_dim, self.kv_heads)
        shapes["attn_q"] = (2 * self.heads * self.head_dim, self.width)
        return shapes | dict.fromkeys(("attn_q_norm", "attn_k_norm"), (self.head_dim,))

    def delta_net(self) -> Shapes:
        inner = self.state_heads * self.state_dim
        channels = inner + 2 * self.state_key_heads * self.state_dim
        return {
            "attn_qkv": (channels, self.width),
            "attn_gate": (inner, self.width),
            "ssm_conv1d": (channels, 4),
            "ssm_alpha": (self.state_heads, self.width),
            "ssm_beta": (self.state_heads, self.width),
            "ssm_dt.bias": (self.state_heads,),
            "ssm_a": (self.state_heads,),
            "ssm_norm": (self.state_dim,),
            "ssm_out": (self.width, inner),
        }

    def values(self, name: str, noise: Floats) -> Floats | None:
        if name.endswith(".ssm_a"):  # memories of a few tokens to a few hundred
            return -np.geomspace(0.005, 0.5, len(noise))
        if name.endswith("ssm_norm.weight"):
            return 0.5 * (1 + 0.1 * noise)
        return super().values(name, noise)


FAMILIES: dict[str, Family] = {
    "phi-3.5-mini": Phi3(layers=32, width=3072, ff=8192, heads=32, kv_heads=32, head_dim=96, vocab=32064),
    "phi-4-mini": Phi3(
        layers=32,
        width=3072,
        ff=8192,
        heads=24,
        kv_heads=8,
        head_dim=128,
        vocab=200064,
        pre="gpt-4o",
        tied=True,
    ),
    "gemma-2-2b": Gemma(
        arch="gemma2",
        layers=26,
        width=2304,
        ff=9216,
        heads=8,
        kv_heads=4,
        head_dim=256,
        vocab=256000,
        window=4096,
    ),
    "gemma-3-4b": Gemma(
        arch="gemma3",
        layers=34,
        width=2560,
        ff=10240,
        heads=8,
        kv_heads=4,
        head_dim=256,
        vocab=262144,
        window=1024,
    ),
    "gemma-4-e2b": Gemma4(
        layers=35,
        width=1536,
        ff=6144,
        heads=8,
        kv_heads=1,
        window=512,
        period=5,
        shared_layers=20,
        doubles_shared_ff=True,
        per_layer=256,
    ),
    "gemma-4-26b-a4b": Gemma4(
        layers=30,
        width=2816,
        ff=2112,
        heads=16,
        kv_heads=8,
        full_kv_heads=2,
        window=1024,
        experts=128,
        experts_used=8,
        expert_ff=704,
    ),
    "gpt-oss-20b": GptOss(
        layers=24,
        width=2880,
        ff=2880,
        heads=64,
        kv_heads=8,
        head_dim=64,
        vocab=201088,
        pre="gpt-4o",
        window=128,
        experts=32,
        experts_used=4,
        expert_ff=2880,
    ),
    "qwen3.5-0.8b": Qwen35(layers=24, width=1024, ff=3584, heads=8, kv_heads=2, state_heads=16, tied=True),
    "qwen3.5-9b": Qwen35(layers=32, width=4096, ff=12288, heads=16, kv_heads=4),
    "qwen3.5-35b-a3b": Qwen35(
        arch="qwen35moe",
        layers=40,
        width=2048,
        ff=512,
        heads=16,
        kv_heads=2,
        experts=256,
        experts_used=8,
        expert_ff=512,
    ),
}
