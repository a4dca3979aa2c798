#!/usr/bin/env python3
"""Write a GGUF with the structure of a published model and random, well-scaled weights.

Speed and memory do not depend on the weights' values, and two correct engines agree on any
weights, so these files stand in for models that are too large to download. Their text is noise.

    make_model.py llama-3.1-8b m.gguf              full size (4.58 GiB, as the published file)
    make_model.py kimi-k2 m.gguf --tiny            same structure in a few tens of MiB
    make_model.py kimi-k2 m.gguf --sparse          full size, weights left as holes: for planning
    make_model.py qwen3-8b m.gguf --tiny --type IQ3_S --shards 3
"""

import argparse
import math
import os
import re
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import gguf
import numpy as np
from families import FAMILIES, Family
from gguf import GGMLQuantizationType as T
from hybrids import HYBRIDS
from relatives import RELATIVES
from sparse import SPARSE


@dataclass(frozen=True)
class Model:
    arch: str
    layers: int
    width: int
    ff: int
    heads: int
    kv_heads: int
    vocab: int
    pre: str
    rope_base: float
    eps: float = 1e-6
    context: int = 131072
    head_dim: int = 128
    tied: bool = False
    rope_freqs: bool = False
    experts: int = 0
    experts_used: int = 0
    expert_ff: int = 0
    dense_layers: int = 0
    expert_scale: float = 1.0
    q_rank: int = 0
    yarn: float = 0.0
    split_kv_b: bool = False
    mix: str = "Q4_K_M"
    shards: int = 1
    # Variants that only bench/conformance.py writes.
    expert_groups: int = 0
    softmax_gating: bool = False
    tensor_per_expert: bool = False
    score_bias: float = 0.0


R1 = Model(
    "deepseek2",
    61,
    7168,
    18432,
    128,
    128,
    129280,
    "deepseek-v3",
    1e4,
    context=163840,
    experts=256,
    experts_used=8,
    expert_ff=2048,
    dense_layers=3,
    expert_scale=2.5,
    q_rank=1536,
    yarn=40.0,
    mix="UD-IQ2_XXS",
    shards=4,
)
MODELS = {
    "llama-3.2-1b": Model(
        "llama",
        16,
        2048,
        8192,
        32,
        8,
        128256,
        "llama-bpe",
        5e5,
        1e-5,
        head_dim=64,
        tied=True,
        rope_freqs=True,
    ),
    "llama-3.1-8b": Model("llama", 32, 4096, 14336, 32, 8, 128256, "llama-bpe", 5e5, 1e-5, rope_freqs=True),
    "r1-distill-qwen-7b": Model("qwen2", 28, 3584, 18944, 28, 4, 152064, "deepseek-r1-qwen", 1e4),
    "qwen3-8b": Model("qwen3", 36, 4096, 12288, 32, 8, 151936, "qwen2", 1e6, context=40960),
    "qwen3-30b-a3b": Model(
        "qwen3moe",
        48,
        2048,
        6144,
        32,
        4,
        151936,
        "qwen2",
        1e6,
        context=40960,
        experts=128,
        experts_used=8,
        expert_ff=768,
    ),
    "mixtral-8x7b": Model(
        "llama",
        32,
        4096,
        14336,
        32,
        8,
        32000,
        "default",
        1e6,
        1e-5,
        32768,
        experts=8,
        experts_used=2,
        expert_ff=14336,
        mix="Q4_K",
    ),
    "deepseek-r1": R1,
    "kimi-k2": replace(
        R1,
        heads=64,
        kv_heads=1,
        vocab=163840,
        pre="kimi-k2",
        rope_base=5e4,
        context=131072,
        experts=384,
        dense_layers=1,
        expert_scale=2.827,
        yarn=32.0,
        split_kv_b=True,
        mix="UD-Q2_K_XL",
        shards=8,
    ),
}
PRESETS: dict[str, Model | Family] = {**MODELS, **FAMILIES, **RELATIVES, **HYBRIDS, **SPARSE}
# Each holds a whole tensor in memory.
MOST_WRITERS = 8
KV_RANK, NOPE_DIM, ROPE_DIM, V_DIM = 512, 128, 64, 128

# Byte offset of each block's f16 scale, then of its f16 minimum where it has one.
SCALE_FIELDS = {
    T.Q4_0: (0,),
    T.Q4_1: (0, 2),
    T.Q5_0: (0,),
    T.Q5_1: (0, 2),
    T.Q8_0: (0,),
    T.Q2_K: (80, 82),
    T.Q3_K: (108,),
    T.Q4_K: (0, 2),
    T.Q5_K: (0, 2),
    T.Q6_K: (208,),
    T.IQ1_S: (0,),
    T.IQ2_XXS: (0,),
    T.IQ2_XS: (0,),
    T.IQ2_S: (0,),
    T.IQ3_XXS: (0,),
    T.IQ3_S: (0,),
    T.IQ4_NL: (0,),
    T.IQ4_XS: (0,),
}
SIGNED_SCALE = (T.Q4_0, T.Q5_0, T.Q3_K, T.Q6_K, T.IQ4_NL, T.IQ4_XS)
FROM_FLOATS = (T.F32, T.F16, T.BF16, T.TQ1_0, T.TQ2_0)
# The gguf wheel lacks some of these. They are offered with llama.cpp's gguf-py on PYTHONPATH.
NEWEST_TYPES = [
    t for t in T if t.name in ("NVFP4", "Q1_0", "Q2_0", "F8_E4M3") and hasattr(gguf.quants, t.name)
]
TYPES = {t.name: t for t in (*FROM_FLOATS, *SCALE_FIELDS, T.IQ1_M, T.MXFP4, *NEWEST_TYPES)}


def shrink(m: Model) -> Model:
    """Keep head sizes, grouping and routing; cut everything else."""
    group = m.heads // m.kv_heads if m.arch != "deepseek2" else 2
    heads = 2 * group
    kv_heads = 2 if m.arch != "deepseek2" else (1 if m.split_kv_b else heads)
    return replace(
        m,
        layers=3,
        width=heads * m.head_dim,
        ff=768,
        heads=heads,
        kv_heads=kv_heads,
        vocab=1024,
        experts=min(m.experts, 16),
        expert_ff=768 if m.arch == "llama" else 256,
        dense_layers=min(m.dense_layers, 1),
        q_rank=min(m.q_rank, 256),
        shards=1,
    )


def tensors(m: Model) -> Iterator[tuple[str, tuple[int, ...]]]:
    """Names and shapes, outermost dimension first."""
    yield "token_embd.weight", (m.vocab, m.width)
    yield "output_norm.weight", (m.width,)
    if not m.tied:
        yield "output.weight", (m.vocab, m.width)
    if m.rope_freqs:
        yield "rope_freqs.weight", (m.head_dim // 2,)
    for i in range(m.layers):
        attention = latent_attention(m) if m.arch == "deepseek2" else grouped_attention(m)
        for name, shape in {**attention, **feed_forward(m, i)}.items():
            yield f"blk.{i}.{name}" + ("" if name.endswith(".bias") else ".weight"), shape


def grouped_attention(m: Model) -> dict[str, tuple[int, ...]]:
    q, kv = m.heads * m.head_dim, m.kv_heads * m.head_dim
    out = {
        "attn_norm": (m.width,),
        "attn_q": (q, m.width),
        "attn_k": (kv, m.width),
        "attn_v": (kv, m.width),
        "attn_output": (m.width, q),
    }
    if m.arch == "qwen2":
        out |= {"attn_q.bias": (q,), "attn_k.bias": (kv,), "attn_v.bias": (kv,)}
    if m.arch.startswith("qwen3"):
        out |= {"attn_q_norm": (m.head_dim,), "attn_k_norm": (m.head_dim,)}
    return out


def latent_attention(m: Model) -> dict[str, tuple[int, ...]]:
    q = m.heads * (NOPE_DIM + ROPE_DIM)
    ranked = {"attn_q_a": (m.q_rank, m.width), "attn_q_a_norm": (m.q_rank,), "attn_q_b": (q, m.q_rank)}
    out = {
        "attn_norm": (m.width,),
        **(ranked if m.q_rank else {"attn_q": (q, m.width)}),
        "attn_kv_a_mqa": (KV_RANK + ROPE_DIM, m.width),
        "attn_kv_a_norm": (KV_RANK,),
        "attn_output": (m.width, m.heads * V_DIM),
    }
    if m.split_kv_b:
        return out | {"attn_k_b": (m.heads, KV_RANK, NOPE_DIM), "attn_v_b": (m.heads, V_DIM, KV_RANK)}
    return out | {"attn_kv_b": (m.heads * (NOPE_DIM + V_DIM), KV_RANK)}


def feed_forward(m: Model, layer: int) -> dict[str, tuple[int, ...]]:
    def gated(suffix: str, ff: int, *outer: int) -> dict[str, tuple[int, ...]]:
        return {
            f"ffn_gate{suffix}": (*outer, ff, m.width),
            f"ffn_up{suffix}": (*outer, ff, m.width),
            f"ffn_down{suffix}": (*outer, m.width, ff),
        }

    out: dict[str, tuple[int, ...]] = {"ffn_norm": (m.width,)}
    if not m.experts or layer < m.dense_layers:
        return out | gated("", m.ff)
    out["ffn_gate_inp"] = (m.experts, m.width)
    if m.tensor_per_expert:
        return out | {n: s for e in range(m.experts) for n, s in gated(f".{e}", m.expert_ff).items()}
    out |= gated("_exps", m.expert_ff, m.experts)
    if m.arch == "deepseek2":
        out |= {} if m.softmax_gating else {"exp_probs_b.bias": (m.experts,)}
        out |= gated("_shexp", m.expert_ff)
    return out


def storage(m: Model | Family, name: str, shape: tuple[int, ...]) -> T:
    """The published mixes: exact for Q4_K_M, close in size for the two UD mixes."""
    if len(shape) == 1 or "ffn_gate_inp" in name:
        return T.F32
    if isinstance(m, Family) and (own := m.storage(name)) is not None:
        return own
    if m.mix in TYPES:
        chosen = TYPES[m.mix]
    elif name == "output.weight" or (m.tied and name == "token_embd.weight"):
        chosen = T.Q6_K
    elif m.mix == "Q4_K_M":
        i, eighth = int(name.split(".")[1]) if name.startswith("blk") else 0, m.layers // 8
        wide = i < eighth or i >= 7 * m.layers // 8 or (i - eighth) % 3 == 2
        chosen = T.Q6_K if wide and ("attn_v" in name or "ffn_down" in name) else T.Q4_K
    elif m.mix == "UD-IQ2_XXS":
        chosen = (
            T.Q2_K
            if "down_exps" in name
            else T.IQ2_XXS
            if "_exps" in name
            else T.Q5_K
            if "shexp" in name
            else T.Q6_K
            if "attn_kv" in name
            else T.Q4_K
        )
    else:
        chosen = (
            T.Q3_K
            if "down_exps" in name
            else T.Q2_K
            if "_exps" in name
            else T.Q8_0
            if name.endswith(("k_b.weight", "v_b.weight"))
            else T.Q4_K
        )
    return chosen if shape[-1] % gguf.GGML_QUANT_SIZES[chosen][0] == 0 else T.Q8_0


def set_scales(blocks: np.ndarray, kind: T, scale: np.ndarray, minimum: float) -> None:
    words = blocks.view(np.uint16)
    bits = scale.astype(np.float16).view(np.uint16)
    if kind == T.IQ1_M:  # the scale is spread over the top nibbles of the last four words
        for i in range(4):
            words[:, 24 + i] = (words[:, 24 + i] & 0x0FFF) | (((bits >> (4 * i)) & 0xF) << 12)
        return
    fields = SCALE_FIELDS[kind]
    words[:, fields[0] // 2] = bits
    if len(fields) == 2:
        words[:, fields[1] // 2] = (scale * minimum).astype(np.float16).view(np.uint16)


def eight_bit_floats(values: np.ndarray) -> np.ndarray:
    """E4M3, whose bits are the top ones of a half float that is 256 times smaller."""
    halves = (values / 256).astype(np.float16).view(np.uint16)
    return np.asarray((halves >> 8 & 0x80) | ((halves & 0x7FFF) + 0x40) >> 7, np.uint8)


def random_blocks(rng: np.random.Generator, kind: T, count: int, std: float) -> np.ndarray:
    """Uniform random bits, with scales fitted so that values have mean 0 and the given spread."""
    size = gguf.GGML_QUANT_SIZES[kind][1]

    def draw(n: int) -> np.ndarray:
        raw = rng.integers(0, 2**64, (n * size + 7) // 8, np.uint64).view(np.uint8)
        blocks = raw[: n * size].reshape(n, size)
        if kind == T.Q8_0:  # quantizers never write -128
            blocks[blocks == 0x80] = 0
        return blocks

    def values(minimum: float) -> np.ndarray:
        set_scales(probe, kind, np.ones(len(probe)), minimum)
        return gguf.dequantize(probe, kind)

    if kind == T.MXFP4:  # the scale is a power of two, and the values' spread is 5.85 times it
        blocks = draw(count)
        blocks[:, 0] = 128 + np.rint(np.log2(std / 5.85 * (0.5 + rng.random(count, np.float32))))
        return blocks
    if kind.name == "NVFP4":  # four 8-bit scales, and the values' spread is 2.9 times theirs
        blocks = draw(count)
        blocks[:, :4] = eight_bit_floats(std / 2.9 * (0.5 + rng.random((count, 4), np.float32)))
        return blocks
    probe = draw(1024)
    at_zero, at_one = float(values(0).mean()), float(values(1).mean())
    minimum = at_zero / (at_zero - at_one) if at_zero != at_one else 0.0
    scale = std / values(minimum).std() * (0.5 + rng.random(count, np.float32))
    if kind in SIGNED_SCALE:
        scale *= rng.choice(np.array([-1, 1], np.float32), count)
    blocks = draw(count)
    set_scales(blocks, kind, scale, minimum)
    return blocks


def weights(name: str, shape: tuple[int, ...], kind: T, seed: int) -> np.ndarray:
    rng = np.random.default_rng([seed, zlib.crc32(name.encode())])
    if name == "rope_freqs.weight":
        return np.interp(np.linspace(0, 1, shape[0]), [0.45, 0.55], [1, 8]).astype(np.float32)
    if len(shape) == 1:
        return (0.1 * rng.standard_normal(shape) + ("norm" in name)).astype(np.float32)
    # Layers add small updates to the residual stream, as in a trained model.
    gain = 0.3 if "ffn_down" in name or "attn_output" in name else 2.0 if name == "output.weight" else 1.0
    std = 0.1 if name == "token_embd.weight" else gain / math.sqrt(shape[-1])
    if kind in FROM_FLOATS or kind.name in ("Q1_0", "Q2_0", "F8_E4M3"):
        floats = rng.standard_normal(shape, np.float32) * np.float32(std)
        return eight_bit_floats(floats) if kind.name == "F8_E4M3" else gguf.quantize(floats, kind)
    return random_blocks(rng, kind, math.prod(shape) // gguf.GGML_QUANT_SIZES[kind][0], std)


def tensor_data(m: Model | Family, name: str, shape: tuple[int, ...], kind: T, seed: int) -> np.ndarray:
    if isinstance(m, Family):
        rng = np.random.default_rng([seed, zlib.crc32(name.encode())])
        own = m.values(name, rng.standard_normal(shape)) if kind in (T.F32, T.I32) else None
        return (
            weights(name, shape, kind, seed)
            if own is None
            else own.astype(np.int32 if kind == T.I32 else np.float32)
        )
    if expert := re.fullmatch(r"(.*)\.(\d+)\.weight", name):  # the same values as in the merged form
        merged = weights(f"{expert[1]}_exps.weight", (m.experts, *shape), kind, seed)
        return np.asarray(merged.reshape(m.experts, -1)[int(expert[2])])
    data = weights(name, shape, kind, seed)
    # The last number of every key and query becomes `score_bias`, which adds its square to each score.
    last_of_heads = slice(m.head_dim - 1, None, m.head_dim)
    if m.score_bias and name.endswith(("attn_q.bias", "attn_k.bias")):
        data[last_of_heads] = m.score_bias
    if m.score_bias and name.endswith("attn_k.weight"):
        data.reshape(shape[0], -1)[last_of_heads] = 0
    return data


def add_hyperparameters(w: gguf.GGUFWriter, m: Model | Family) -> None:
    if isinstance(m, Family):
        for key, value in m.keys().items():
            if isinstance(value, np.ndarray):
                w.add_key_value(
                    f"{m.arch}.{key}", value.tolist(), gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.UINT64
                )
                continue
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            w.add_key_value(f"{m.arch}.{key}", value, kind)
        return
    w.add_block_count(m.layers)
    w.add_context_length(m.context)
    w.add_embedding_length(m.width)
    w.add_feed_forward_length(m.ff)
    w.add_head_count(m.heads)
    w.add_head_count_kv(m.kv_heads)
    w.add_rope_freq_base(m.rope_base)
    w.add_layer_norm_rms_eps(m.eps)
    if m.experts:
        w.add_expert_count(m.experts)
        w.add_expert_used_count(m.experts_used)
    if m.experts and m.arch != "llama":
        w.add_expert_feed_forward_length(m.expert_ff)
    if m.arch.startswith("qwen3"):
        w.add_key_length(m.head_dim)
        w.add_value_length(m.head_dim)
    if m.arch != "deepseek2":
        return
    w.add_vocab_size(m.vocab)
    w.add_leading_dense_block_count(m.dense_layers)
    w.add_q_lora_rank(m.q_rank)
    if m.expert_groups:
        w.add_expert_group_count(m.expert_groups)
        w.add_expert_group_used_count(m.expert_groups // 2)
    w.add_kv_lora_rank(KV_RANK)
    w.add_key_length((KV_RANK if m.split_kv_b else NOPE_DIM) + ROPE_DIM)
    w.add_value_length(KV_RANK if m.split_kv_b else V_DIM)
    if m.split_kv_b:
        w.add_key_length_mla(NOPE_DIM + ROPE_DIM)
        w.add_value_length_mla(V_DIM)
    w.add_expert_shared_count(1)
    w.add_expert_weights_scale(m.expert_scale)
    w.add_expert_weights_norm(not m.softmax_gating)
    gating = gguf.ExpertGatingFuncType
    w.add_expert_gating_func(gating.SOFTMAX if m.softmax_gating else gating.SIGMOID)
    w.add_rope_dimension_count(ROPE_DIM)
    w.add_rope_scaling_type(gguf.RopeScalingType.YARN)
    w.add_rope_scaling_factor(m.yarn)
    w.add_rope_scaling_orig_ctx_len(4096)
    w.add_rope_scaling_yarn_log_mul(0.1)


def add_vocabulary(w: gguf.GGUFWriter, m: Model | Family) -> None:
    """Three control tokens, one token per byte, one merged token, then filler."""
    kind = gguf.TokenType
    if m.pre == "default":
        w.add_tokenizer_model("llama")
        pieces, byte_kind = [f"<0x{b:02X}>" for b in range(256)] + ["▁"], kind.BYTE
        w.add_token_scores([-float(i) for i in range(m.vocab)])
    else:
        w.add_tokenizer_model("gpt2")
        hidden = [b for b in range(256) if not (33 <= b <= 126 or 161 <= b <= 172 or b >= 174)]
        pieces = [chr(256 + hidden.index(b) if b in hidden else b) for b in range(256)] + ["Ġt"]
        byte_kind = kind.NORMAL
        w.add_token_merges(["Ġ t"])
    w.add_tokenizer_pre(m.pre)
    filler = [f"w{i}" for i in range(260, m.vocab)]
    if m.arch == "phi3":  # llama.cpp insists on this token in a model of that name
        filler[-1] = "<|endoftext|>"
    w.add_token_list(["<unk>", "<s>", "</s>", *pieces, *filler])
    w.add_token_types([kind.CONTROL] * 3 + [byte_kind] * 256 + [kind.NORMAL] * (m.vocab - 259))
    w.add_bos_token_id(1)
    w.add_eos_token_id(2)
    w.add_add_bos_token(True)


def write(name: str, m: Model | Family, path: Path, sparse: bool, seed: int) -> str:
    """Returns a line that describes the file."""
    listed = [
        (n, shape, storage(m, n, shape))
        for n, shape in (m.tensors() if isinstance(m, Family) else tensors(m))
    ]
    per_shard = math.ceil(len(listed) / m.shards) if m.shards > 1 else 0
    w = gguf.GGUFWriter(path, m.arch, split_max_tensors=per_shard)
    w.add_name(f"{name} (random weights)")
    add_hyperparameters(w, m)
    add_vocabulary(w, m)
    for n, shape, kind in listed:
        byte_shape = gguf.quant_shape_to_byte_shape(shape, kind)
        w.add_tensor_info(n, byte_shape, np.dtype(np.uint8), math.prod(byte_shape), kind)
    w.write_header_to_file()
    w.write_kv_data_to_file()
    w.write_ti_data_to_file()
    specs = {n: (shape, kind) for n, shape, kind in listed}
    files = w.fout or []
    places = []
    for file, shard in zip(files, w.tensors, strict=True):
        offset = w.ggml_pad(file.tell(), w.data_alignment)
        for n, info in shard.items():
            places.append((n, file.name, offset))
            offset += w.ggml_pad(info.nbytes, w.data_alignment)
        file.truncate(offset)
    first = files[0].name
    w.close()

    def fill(tensor: str, shard_path: str, start: int) -> None:
        with open(shard_path, "r+b") as out:
            out.seek(start)
            out.write(tensor_data(m, tensor, *specs[tensor], seed).data)

    with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), MOST_WRITERS)) as pool:
        list(pool.map(lambda place: fill(*place), [] if sparse else places))
    size = sum(math.prod(gguf.quant_shape_to_byte_shape(s, k)) for _, s, k in listed)
    return f"{first}: {len(listed)} tensors, {size / 2**30:.3f} GiB"


def main() -> None:
    p = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    p.add_argument("model", choices=PRESETS)
    p.add_argument("out", type=Path)
    p.add_argument("--tiny", action="store_true")
    p.add_argument("--sparse", action="store_true")
    p.add_argument("--type", choices=TYPES, help="store every matrix in this type")
    p.add_argument("--layers", type=int)
    p.add_argument("--shards", type=int)
    p.add_argument("--width", type=int, help="with --hidden, for timing a Llama's matmuls at other sizes")
    p.add_argument("--hidden", type=int)
    p.add_argument("--seed", type=int, default=0)
    a = p.parse_args()
    m = PRESETS[a.model]
    if a.tiny:
        m = m.shrunk() if isinstance(m, Family) else shrink(m)
    if a.width or a.hidden:
        if not (a.width and a.hidden and isinstance(m, Model) and m.arch == "llama"):
            p.error("--width and --hidden go together, and with a model of the llama architecture")
        m = replace(m, width=a.width, ff=a.hidden, heads=a.width // 128, kv_heads=2, head_dim=128, vocab=4096)
    m = replace(m, mix=a.type or m.mix, layers=a.layers or m.layers, shards=a.shards or m.shards)
    print(write(a.model, m, a.out, a.sparse, a.seed))


if __name__ == "__main__":
    main()
