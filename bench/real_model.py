#!/usr/bin/env python3
"""Download a small trained model from Hugging Face and write it as a float16 GGUF.

    real_model.py smollm2 smollm2-f16.gguf     llama architecture, chat template; rows of 576
    real_model.py gpt2 gpt2-f16.gguf           rows of 768, so K-quants apply to every matrix
    real_model.py distilgpt2 distil-f16.gguf   the same with half the layers

`peer.py quantize` then makes the quantized files that users bring.
"""

import json
import sys
from pathlib import Path

import gguf
import numpy as np
from huggingface_hub import snapshot_download

REPOS = {
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "gpt2": "openai-community/gpt2",
    "distilgpt2": "distilbert/distilgpt2",
}


def read_safetensors(path: Path) -> dict[str, np.ndarray]:
    raw = np.memmap(path, np.uint8, "r")
    start = 8 + int(raw[:8].view(np.uint64)[0])
    out = {}
    for name, info in json.loads(raw[8:start].tobytes()).items():
        if name != "__metadata__":
            data: np.ndarray = raw[start + info["data_offsets"][0] : start + info["data_offsets"][1]]
            if info["dtype"] == "BF16":
                data = data.view(np.uint16).astype(np.uint32) << 16
            out[name] = data.view(np.float32).reshape(info["shape"])
    return out


def add_vocabulary(w: gguf.GGUFWriter, folder: Path, pre: str) -> None:
    spec = json.loads((folder / "tokenizer.json").read_text())
    ids = spec["model"]["vocab"]
    special = {t["content"] for t in spec["added_tokens"] if t["special"]}
    tokens = sorted(ids, key=ids.get)
    w.add_tokenizer_model("gpt2")
    w.add_tokenizer_pre(pre)
    w.add_token_list(tokens)
    w.add_token_types([gguf.TokenType.CONTROL if t in special else gguf.TokenType.NORMAL for t in tokens])
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(w, quiet=True)
    w.add_add_bos_token(False)


def main(model: str, target: str) -> None:
    wanted = ["*.json", "merges.txt", "model.safetensors"]
    folder = Path(snapshot_download(REPOS[model], allow_patterns=wanted, ignore_patterns="*/*"))
    c = json.loads((folder / "config.json").read_text())
    gpt2 = c["model_type"] == "gpt2"
    arch = gguf.MODEL_ARCH.GPT2 if gpt2 else gguf.MODEL_ARCH.LLAMA
    w = gguf.GGUFWriter(target, gguf.MODEL_ARCH_NAMES[arch])
    w.add_name(REPOS[model])
    layers = c.get("n_layer") or c["num_hidden_layers"]
    width = c.get("n_embd") or c["hidden_size"]
    heads = c.get("n_head") or c["num_attention_heads"]
    w.add_block_count(layers)
    w.add_embedding_length(width)
    w.add_head_count(heads)
    w.add_context_length(c.get("n_ctx") or c["max_position_embeddings"])
    w.add_feed_forward_length(c.get("intermediate_size", 4 * width))
    if gpt2:
        w.add_layer_norm_eps(c["layer_norm_epsilon"])
    else:
        w.add_head_count_kv(c["num_key_value_heads"])
        w.add_rope_freq_base(c["rope_theta"])
        w.add_layer_norm_rms_eps(c["rms_norm_eps"])
    add_vocabulary(w, folder, "gpt-2" if gpt2 else "smollm")

    names = gguf.get_tensor_name_map(arch, layers)
    for source, x in read_safetensors(folder / "model.safetensors").items():
        if source.endswith(".attn.bias"):  # a stored causal mask
            continue
        name = names.get_name(source, try_suffixes=(".weight", ".bias"))
        if name is None:
            sys.exit(f"GGUF has no name for the tensor {source}")
        if gpt2 and name.startswith("blk") and x.ndim == 2:
            x = x.T
        if name.endswith(("attn_q.weight", "attn_k.weight")):  # GGUF llama rotates adjacent pairs
            x = x.reshape(-1, 2, width // heads // 2, width).swapaxes(1, 2).reshape(x.shape)
        half = x.ndim == 2 and "position" not in name
        w.add_tensor(name, np.ascontiguousarray(x, np.float16 if half else np.float32))
    w.write_header_to_file()
    w.write_kv_data_to_file()
    w.write_tensors_to_file()
    w.close()


if __name__ == "__main__":
    if len(sys.argv) != 3 or sys.argv[1] not in REPOS:
        sys.exit(__doc__)
    main(*sys.argv[1:])
