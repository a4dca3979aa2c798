"""Presets for make_model.py of families that vary Llama's layer by a few tensors and keys."""

from dataclasses import dataclass

from families import Family, Keys, Shapes


@dataclass(frozen=True, kw_only=True)
class Mistral3(Family):
    arch: str = "mistral3"
    pre: str = "tekken"

    def keys(self) -> Keys:
        return super().keys() | {
            "rope.freq_base": 1e6,
            "rope.scaling.type": "yarn",
            "rope.scaling.factor": 16.0,
            "rope.scaling.original_context_length": 16384,
            "rope.scaling.yarn_log_multiplier": 1.0,
            "attention.temperature_scale": 0.1,
        }

    def layer(self, index: int) -> Shapes:
        attention = self.attention(self.head_dim, self.kv_heads)
        return self.norms("attn_norm", "ffn_norm") | attention | self.gated("", self.ff)


@dataclass(frozen=True, kw_only=True)
class Qwen3Vl(Family):
    arch: str = "qwen3vl"
    pre: str = "qwen2"

    def keys(self) -> Keys:
        return super().keys() | {
            "rope.freq_base": 5e6,
            "rope.dimension_sections": [24, 20, 20, 0],
            "n_deepstack_layers": 3,
        }

    def layer(self, index: int) -> Shapes:
        head_norms: Shapes = dict.fromkeys(("attn_q_norm", "attn_k_norm"), (self.head_dim,))
        attention = self.attention(self.head_dim, self.kv_heads) | head_norms
        return self.norms("attn_norm", "ffn_norm") | attention | self.gated("", self.ff)


@dataclass(frozen=True, kw_only=True)
class SigmoidExperts(Family):
    """After a few dense layers, experts with a bias in their choice, and a shared one."""

    dense_layers: int = 1
    expert_scale: float = 1.0

    def keys(self) -> Keys:
        return super().keys() | {
            "leading_dense_block_count": self.dense_layers,
            "expert_shared_count": 1,
            "expert_gating_func": 2,
            "expert_weights_norm": True,
            "expert_weights_scale": self.expert_scale,
        }

    def feed_forward(self, index: int) -> Shapes:
        if index < self.dense_layers:
            return self.gated("", self.ff)
        return self.routed() | {"exp_probs_b.bias": (self.experts,)} | self.gated("_shexp", self.expert_ff)


@dataclass(frozen=True, kw_only=True)
class Glm4Moe(SigmoidExperts):
    arch: str = "glm4moe"
    pre: str = "glm4"

    def keys(self) -> Keys:
        return super().keys() | {"rope.freq_base": 1e6, "rope.dimension_count": self.head_dim // 2}

    def layer(self, index: int) -> Shapes:
        attention = self.attention(self.head_dim, self.kv_heads)
        biases = {f"attn_{part}.bias": attention[f"attn_{part}"][:1] for part in "qkv"}
        return self.norms("attn_norm", "post_attention_norm") | attention | biases | self.feed_forward(index)


RELATIVES: dict[str, Family] = {
    "ministral-3-8b": Mistral3(
        layers=34, width=4096, ff=14336, heads=32, kv_heads=8, head_dim=128, vocab=131072
    ),
    "qwen3-vl-8b": Qwen3Vl(layers=36, width=4096, ff=12288, heads=32, kv_heads=8, head_dim=128, vocab=151936),
    "glm-4.5-air": Glm4Moe(
        layers=46,
        width=4096,
        ff=10944,
        heads=96,
        kv_heads=8,
        head_dim=128,
        vocab=151552,
        experts=128,
        experts_used=8,
        expert_ff=1408,
    ),
}
