#!/usr/bin/env python3
"""Write an encoder of docs/performance.md with random weights, for timing only.

    timing_encoders.py bert all-minilm-l6-v2 m.gguf
    timing_encoders.py image m.gguf mmproj.gguf

A BERT's vocabulary has a token for each word of `embeddings.py texts`. The image encoder is Qwen 3.5's,
and comes with a language model of one narrow layer, so that a request's time is the encoder's.
"""

import argparse
import re
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as T
from make_model import weights
from serving import ROOT


@dataclass(frozen=True)
class Shape:
    layers: int
    width: int
    hidden: int
    heads: int


BERTS = {"all-minilm-l6-v2": Shape(6, 384, 1536, 12), "bert-large": Shape(24, 1024, 4096, 16)}
BERT_VOCABULARY = 30522
BERT_CONTEXT = 512
IMAGE_ENCODER = Shape(27, 1152, 4304, 16)
LANGUAGE_MODEL = Shape(1, 4096, 256, 2)
HEAD_SIZE = 128
PATCH = 16
IMAGE_SIDE = 768


class Writer(gguf.GGUFWriter):
    """Adds random tensors. Its matrices have the type `kind`."""

    def __init__(self, path: Path, architecture: str, kind: T) -> None:
        super().__init__(path, architecture)
        self.kind = kind

    def tensor(self, name: str, shape: tuple[int, ...], kind: T = T.F32) -> None:
        data = weights(name, shape, kind, seed=0).view(np.uint8).reshape(*shape[:-1], -1)
        self.add_tensor(name, data, raw_dtype=kind)

    def weight(self, stem: str, *shape: int, has_bias: bool = True) -> None:
        """A matrix, or with one size a norm."""
        self.tensor(f"{stem}.weight", shape, self.kind if len(shape) > 1 else T.F32)
        if has_bias:
            self.tensor(f"{stem}.bias", shape[:1])

    def sizes(self, prefix: str, shape: Shape) -> None:
        self.add_uint32(f"{prefix}.block_count", shape.layers)
        self.add_uint32(f"{prefix}.embedding_length", shape.width)
        self.add_uint32(f"{prefix}.feed_forward_length", shape.hidden)
        self.add_uint32(f"{prefix}.attention.head_count", shape.heads)

    def finish(self) -> None:
        self.write_header_to_file()
        self.write_kv_data_to_file()
        self.write_tensors_to_file()
        self.close()


def write_bert(shape: Shape, path: Path) -> None:
    file, width = Writer(path, "bert", T.Q8_0), shape.width
    file.sizes("bert", shape)
    file.add_context_length(BERT_CONTEXT)
    file.add_layer_norm_eps(1e-12)
    file.add_causal_attention(False)
    file.add_pooling_type(gguf.PoolingType.MEAN)

    words = sorted(set(re.findall(r"[a-z0-9]+|\S", (ROOT / "LICENSE-APACHE").read_text().lower())))
    tokens = ["[UNK]", "[CLS]", "[SEP]", *(f"▁{word}" for word in words)]
    file.add_tokenizer_model("bert")
    file.add_token_list(tokens + [f"[unused{index}]" for index in range(len(tokens), BERT_VOCABULARY)])
    file.add_unk_token_id(0)
    file.add_bos_token_id(1)
    file.add_eos_token_id(2)
    file.add_sep_token_id(2)

    file.weight("token_embd", BERT_VOCABULARY, width, has_bias=False)
    file.tensor("position_embd.weight", (BERT_CONTEXT, width))
    file.tensor("token_types.weight", (2, width))
    file.weight("token_embd_norm", width)
    for layer in range(shape.layers):
        for part in "q", "k", "v", "output":
            file.weight(f"blk.{layer}.attn_{part}", width, width)
        file.weight(f"blk.{layer}.attn_output_norm", width)
        file.weight(f"blk.{layer}.ffn_up", shape.hidden, width)
        file.weight(f"blk.{layer}.ffn_down", width, shape.hidden)
        file.weight(f"blk.{layer}.layer_output_norm", width)
    file.finish()


def write_projector(path: Path) -> None:
    file, shape, width = Writer(path, "clip", T.F16), IMAGE_ENCODER, IMAGE_ENCODER.width
    file.sizes("clip.vision", shape)
    file.add_string("clip.projector_type", "qwen3vl_merger")
    file.add_vision_use_gelu(True)
    file.add_vision_patch_size(PATCH)
    file.add_vision_image_size(IMAGE_SIDE)
    file.add_vision_spatial_merge_size(2)
    file.add_vision_attention_layernorm_eps(1e-6)
    file.add_vision_image_mean([0.5] * 3)
    file.add_vision_image_std([0.5] * 3)

    file.weight("v.patch_embd", width, 3, PATCH, PATCH)
    file.tensor("v.patch_embd.weight.1", (width, 3, PATCH, PATCH), T.F16)
    file.tensor("v.position_embd.weight", ((IMAGE_SIDE // PATCH) ** 2, width))
    for layer in range(shape.layers):
        file.weight(f"v.blk.{layer}.ln1", width)
        file.weight(f"v.blk.{layer}.attn_qkv", 3 * width, width)
        file.weight(f"v.blk.{layer}.attn_out", width, width)
        file.weight(f"v.blk.{layer}.ln2", width)
        file.weight(f"v.blk.{layer}.ffn_up", shape.hidden, width)
        file.weight(f"v.blk.{layer}.ffn_down", width, shape.hidden)
    file.weight("v.post_ln", width)
    file.weight("mm.0", 4 * width, 4 * width)
    file.weight("mm.2", LANGUAGE_MODEL.width, 4 * width)
    file.finish()


def write_language_model(path: Path) -> None:
    file, shape, width = Writer(path, "llama", T.F16), LANGUAGE_MODEL, LANGUAGE_MODEL.width
    file.sizes("llama", shape)
    file.add_context_length(16384)
    file.add_key_length(HEAD_SIZE)
    file.add_value_length(HEAD_SIZE)
    file.add_layer_norm_rms_eps(1e-6)

    controls = ["<unk>", "<s>", "</s>", "<|vision_start|>", "<|vision_end|>"]
    file.add_tokenizer_model("llama")
    file.add_token_list(controls + [f"<0x{byte:02X}>" for byte in range(256)])
    file.add_token_types([gguf.TokenType.CONTROL] * len(controls) + [gguf.TokenType.BYTE] * 256)

    heads = shape.heads * HEAD_SIZE
    shapes = {
        "token_embd": (len(controls) + 256, width),
        "blk.0.attn_norm": (width,),
        **{f"blk.0.attn_{part}": (heads, width) for part in "qkv"},
        "blk.0.attn_output": (width, heads),
        "blk.0.ffn_norm": (width,),
        **{f"blk.0.ffn_{part}": (shape.hidden, width) for part in ("gate", "up")},
        "blk.0.ffn_down": (width, shape.hidden),
        "output_norm": (width,),
    }
    for stem, sizes in shapes.items():
        file.weight(stem, *sizes, has_bias=False)
    file.finish()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    kinds = parser.add_subparsers(dest="kind", required=True)
    bert, image = kinds.add_parser("bert"), kinds.add_parser("image")
    bert.add_argument("name", choices=BERTS)
    bert.add_argument("model", type=Path)
    image.add_argument("model", type=Path)
    image.add_argument("mmproj", type=Path)
    arguments = parser.parse_args()
    if arguments.kind == "bert":
        write_bert(BERTS[arguments.name], arguments.model)
    else:
        write_language_model(arguments.model)
        write_projector(arguments.mmproj)


if __name__ == "__main__":
    main()
