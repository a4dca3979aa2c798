#!/usr/bin/env python3
"""Checks and times Sinter's embeddings with trained models from the Hugging Face hub.

embeddings.py accuracy [MODEL...]      cosines and scores against sentence-transformers
embeddings.py tokens [MODEL...]        ids against the tokenizers package, over all of Unicode
embeddings.py speed [-t 2]             all-MiniLM-L6-v2 against llama.cpp and ONNX Runtime
embeddings.py texts OUT [-n 1000]      write the texts of that benchmark

The commands come from $SINTER_BIN, or target/release. Each verb imports only its own peers:

    pip install 'tokenizers<1' sentence-transformers onnxruntime
"""

import argparse
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from serving import BIN, ROOT, compile_plan, post, serving

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
MODELS = [MINILM, "sentence-transformers/all-MiniLM-L12-v2", MULTILINGUAL, "intfloat/e5-small-v2", RERANKER]
LEAST_COSINE = 0.9999
ODD_TEXTS = [
    "Crème brûlée, naïve Ångström: Straße und Größe",
    "Tiếng Việt có dấu, and e\u0301 in two parts",
    "東京タワーは333メートルです。北京欢迎你。한국어 문장",
    "Привет, мир! مرحبا بالعالم नमस्ते दुनिया สวัสดี",
    "I ❤️ llamas 🦙👩‍👩‍👧 🇫🇷",
    "a",
    "世",
    "🦙",
    "  two  spaces,\ta tab and a last space ",
    "title [SEP] abstract </s> ﬁ ½ \uff46\uff55ll",
]


def mixed_texts(count: int) -> list[str]:
    """Runs of words from the Apache licence: queries, sentences and passages of 3 to 180 words."""
    words, rng = (ROOT / "LICENSE-APACHE").read_text().split(), random.Random(0)
    lengths = [round(3 * 60 ** rng.random()) for _ in range(count)]
    return [" ".join(words[rng.randrange(len(words) - length) :][:length]) for length in lengths]


def accuracy(name: str, url: str) -> bool:
    from sentence_transformers import CrossEncoder, SentenceTransformer

    texts = ODD_TEXTS + mixed_texts(30)
    if name == RERANKER:
        query = "Who may grant a patent licence?"
        # In a document, Sinter reads a control token's spelling as text.
        texts = [text.replace("[SEP]", "SEP") for text in texts]
        theirs = CrossEncoder(name).predict([(query, text) for text in texts])
        results = post(f"{url}/v1/rerank", query=query, documents=texts)["results"]
        is_same = [result["index"] for result in results] == np.argsort(-theirs).tolist()
        worst = max(abs(result["relevance_score"] - theirs[result["index"]]) for result in results)
        print(f"{name}: the {'same' if is_same else 'WRONG'} order, scores within {worst:.4f}")
        return bool(is_same)
    model = SentenceTransformer(name)
    data = post(f"{url}/v1/embeddings", input=texts, truncate_prompt_tokens=model.max_seq_length)["data"]
    ours = np.array([item["embedding"] for item in data])
    least = (ours * model.encode(texts, normalize_embeddings=True)).sum(1).min()
    print(f"{name}: the least cosine is {least:.7f}")
    return bool(least >= LEAST_COSINE)


def reference_tokenizer(name: str) -> Any:
    """It neither cuts nor pads."""
    import tokenizers

    if not tokenizers.__version__.startswith("0."):
        # It classes some 140 punctuation marks otherwise.
        sys.exit("error: tokenizers 1.0 has newer Unicode tables than the models; pip install 'tokenizers<1'")
    tokenizer = tokenizers.Tokenizer.from_pretrained(name)
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def tokens(name: str, url: str) -> bool:
    reference, rng = reference_tokenizer(name), random.Random(0)
    characters = [chr(code) for code in [*range(0xD800), *range(0xE000, 0x32000), *range(0xE0000, 0xE0200)]]
    alphabet = "".join(ODD_TEXTS) + "▁#\r\n\0\u0301\u200b\ufffd"
    texts = ODD_TEXTS + mixed_texts(200) + ["a" * 100, "a" * 101]
    texts += ["".join(rng.choices(alphabet, k=rng.randrange(1, 40))) for _ in range(2000)]
    samples = [[text] for text in texts]
    samples += [[f"a{c}b {c}" for c in characters[at : at + 256]] for at in range(0, len(characters), 256)]

    def differs(text: str) -> bool:
        ours = post(f"{url}/tokenize", content=text, add_special=True)["tokens"]
        return bool(ours != reference.encode(text).ids)

    wrong = [text for sample in samples if differs(" ".join(sample)) for text in sample if differs(text)]
    print(f"{name}: {len(wrong)} of {sum(map(len, samples))} texts differ", *map(ascii, wrong[:40]))
    return not wrong


def onnx_runtime(file: str, threads: int, batch: int) -> Callable[[list[list[int]]], None]:
    """Sorts the texts by length, as sentence-transformers does, so that little is padding."""
    import onnxruntime
    from huggingface_hub import hf_hub_download

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(hf_hub_download("Xenova/all-MiniLM-L6-v2", file), options)

    def run(texts: list[list[int]]) -> None:
        texts = sorted(texts, key=len)
        for group in (texts[at : at + batch] for at in range(0, len(texts), batch)):
            ids = np.array([text + [0] * (len(group[-1]) - len(text)) for text in group])
            mask = np.sign(ids)
            rows = session.run(None, {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids})[0]
            np.einsum("bt,btc->bc", mask.astype(np.float32), rows)

    return run


def speed(folder: Path, count: int, threads: int, rounds: int) -> None:
    """Sinter's time includes tokenizing. The others get token ids, and their best setting counts."""
    from huggingface_hub.constants import HF_HUB_CACHE
    from peer_embedder import Embedder

    texts, plan = mixed_texts(count), compile_plan(f"hf:{MINILM}:Q8_0", folder / "q8.plan")
    (folder / "texts").write_text("\n".join(texts))
    ids = [each.ids for each in reference_tokenizer(MINILM).encode_batch(texts)]
    converted = max(Path(HF_HUB_CACHE).glob("*all-MiniLM-L6-v2/sinter-*/*/*Q8_0.gguf"))
    peers: dict[str, Callable[[list[list[int]]], object]] = {
        "llama.cpp Q8_0, flash attention": Embedder(converted, threads).run,
        "llama.cpp Q8_0, plain attention": Embedder(converted, threads, flash=False).run,
    }
    for kind, file in ("float32", "model"), ("int8", "model_quantized"):
        for batch in 1, 8:
            peers[f"ONNX Runtime {kind}, {batch} a batch"] = onnx_runtime(f"onnx/{file}.onnx", threads, batch)

    rates: dict[str, list[float]] = {name: [] for name in ["Sinter Q8_0", *peers]}
    command = f"{BIN}/sinter-run embed {plan} -f {folder}/texts -o {folder}/out.npy -t {threads}".split()
    for _ in range(rounds):
        summary = subprocess.check_output(command, stderr=subprocess.STDOUT)
        rates["Sinter Q8_0"].append(float(summary.split()[-2]))
        for name, run in peers.items():
            start = time.perf_counter()
            run(ids)
            rates[name].append(count / (time.perf_counter() - start))
    print(f"{count} texts, {sum(map(len, ids))} tokens, {threads} threads")
    for name, each in rates.items():
        print(f"{name:36} {statistics.median(each):8.1f} texts/s")


def main() -> None:
    p = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    p.add_argument("verb", choices=["accuracy", "tokens", "speed", "texts"])
    p.add_argument("rest", nargs="*")
    for flag, default in {"-n": 1000, "-t": 2, "-r": 3}.items():
        p.add_argument(flag, type=int, default=default)
    a = p.parse_args()
    with tempfile.TemporaryDirectory() as name:
        if a.verb == "texts":
            Path(a.rest[0]).write_text("\n".join(mixed_texts(a.n)) + "\n")
        elif a.verb == "speed":
            speed(Path(name), a.n, a.t, a.r)
        else:
            check, results = accuracy if a.verb == "accuracy" else tokens, []
            for model in a.rest or MODELS:
                with serving(compile_plan(f"hf:{model}", Path(name) / "model.plan")) as url:
                    results.append(check(model, url))
            sys.exit(not all(results))


if __name__ == "__main__":
    main()
