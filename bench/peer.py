#!/usr/bin/env python3
"""llama.cpp (through llama-cpp-python) as the speed baseline and the independent oracle.

    peer.py bench MODEL.gguf [-p 512] [-n 128] [-d DEPTH] [-t 2] [--gpu]    tokens/s, as JSON
    peer.py logits MODEL.gguf IDS OUT.npy [--exact]                         one row a position
    peer.py judge MODEL.gguf IDS OURS.npy                                   exit 1 if less accurate
    peer.py tokenize MODEL.gguf TEXT_FILE                                   ids, special tokens parsed
    peer.py quantize IN.gguf OUT.gguf Q4_K_M

IDS is a text file of token ids separated by white space. `--exact` evaluates a float32 copy of
the weights with a float32 cache: what the file means, free of any engine's rounding.
`logits` and `judge` take `--last N` (only the final N rows). `-ctk` and `-ctv` set the peer's cache.
`bench` takes `-np N` (decode N sequences together, in total tokens/s) and `--n-cpu-moe N`.
"""

import argparse
import ctypes
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import accuracy
import gguf
import llama_cpp as L
import numpy as np

LOG_ERROR = 4


def log_errors(level: int, text: bytes, _: ctypes.c_void_p) -> None:
    if level == LOG_ERROR or "--verbose" in sys.argv:
        sys.stderr.write(text.decode(errors="replace"))


# llama.cpp keeps only a pointer, so the callback needs a name that keeps it alive.
LOG_CALLBACK = L.llama_log_callback(log_errors)
L.llama_log_set(LOG_CALLBACK, None)


class Peer:
    def __init__(
        self,
        path: Path,
        context: int,
        threads: int = 2,
        gpu: bool = False,
        flash: bool = True,
        exact: bool = False,
        vocab_only: bool = False,
        step: int = 512,
        cache: tuple[str, str] = ("f16", "f16"),
        sequences: int = 1,
        host_expert_layers: int = 0,
    ) -> None:
        L.llama_backend_init()
        mp = L.llama_model_default_params()
        mp.n_gpu_layers, mp.vocab_only = 999 * gpu, vocab_only
        if host_expert_layers:
            layers = "|".join(map(str, range(host_expert_layers)))
            pattern = ctypes.create_string_buffer(rf"blk\.({layers})\.ffn_.*_exps".encode())
            host = L.llama_cpp._lib.ggml_backend_cpu_buffer_type
            host.restype = ctypes.c_void_p
            self.overrides = pattern, (ctypes.c_void_p * 4)(ctypes.addressof(pattern), host())
            mp.tensor_buft_overrides = ctypes.addressof(self.overrides[1])
        self.model = L.llama_model_load_from_file(str(path).encode(), mp)
        if not self.model:
            sys.exit(f"llama.cpp cannot load {path}")
        self.vocab = L.llama_model_get_vocab(self.model)
        self.vocab_size = L.llama_vocab_n_tokens(self.vocab)
        if vocab_only:
            return
        cp = L.llama_context_default_params()
        cp.n_ctx, cp.n_threads, cp.n_threads_batch = context, threads, threads
        cp.n_ubatch, cp.n_seq_max = step, sequences
        cp.flash_attn_type = int(flash and not exact)
        cp.type_k, cp.type_v = (getattr(L, f"GGML_TYPE_{'F32' if exact else c.upper()}") for c in cache)
        self.context = L.llama_init_from_model(self.model, cp)
        if not self.context:
            sys.exit(f"llama.cpp cannot run {path} with these settings")
        self.batch = L.llama_batch_init(512, 0, 1)

    def close(self) -> None:
        L.llama_free(self.context)
        L.llama_model_free(self.model)

    def truncate(self, length: int) -> None:
        memory = L.llama_get_memory(self.context)
        if length == 0:
            L.llama_memory_clear(memory, False)
        elif not L.llama_memory_seq_rm(memory, -1, length, -1):
            sys.exit("llama.cpp cannot rewind this model's state, so -d must be 0")

    def feed(self, ids: list[int]) -> None:
        for at in range(0, len(ids), 2048):
            part = ids[at : at + 2048]
            array = (L.llama_token * len(part))(*part)
            self.decode(L.llama_batch_get_one(array, len(part)))

    def decode(self, batch: L.llama_batch) -> None:
        if status := L.llama_decode(self.context, batch):
            sys.exit(f"llama_decode returned {status}")
        L.llama_synchronize(self.context)

    def decode_all(self, entries: list[tuple[int, int, int]]) -> None:
        """One step over (token, position, sequence) entries, with logits for each."""
        b = self.batch
        b.n_tokens = len(entries)
        for i, (token, position, sequence) in enumerate(entries):
            b.token[i], b.pos[i], b.n_seq_id[i], b.logits[i] = token, position, 1, 1
            b.seq_id[i][0] = sequence
        self.decode(b)

    def logits(self, ids: list[int], last: int = 0) -> np.ndarray:
        rows, start = [], len(ids) - last if last else 0
        self.feed(ids[:start])
        for at in range(start, len(ids), 512):
            self.decode_all([(token, at + i, 0) for i, token in enumerate(ids[at : at + 512])])
            shape = (self.batch.n_tokens, self.vocab_size)
            rows.append(np.ctypeslib.as_array(L.llama_get_logits(self.context), shape).copy())
        return np.concatenate(rows)

    def tokenize(self, text: bytes) -> list[int]:
        out = (L.llama_token * (len(text) + 8))()
        return list(out[: L.llama_tokenize(self.vocab, text, len(text), out, len(out), True, True)])


def write_float32_copy(source: Path, target: Path) -> None:
    reader = gguf.GGUFReader(source)
    w = gguf.GGUFWriter(target, reader.fields["general.architecture"].contents())
    for name, field in reader.fields.items():
        if not name.startswith("GGUF.") and name not in ("general.architecture", "general.alignment"):
            w.add_key_value(name, field.contents(), field.types[0], field.types[-1])
    for t in reader.tensors:
        holds_indexes = t.tensor_type == gguf.GGMLQuantizationType.I32
        w.add_tensor(t.name, t.data if holds_indexes else gguf.dequantize(t.data, t.tensor_type))
    w.write_header_to_file()
    w.write_kv_data_to_file()
    w.write_tensors_to_file()
    w.close()


def logits(
    model: Path,
    ids: list[int],
    exact: bool,
    last: int = 0,
    cache: tuple[str, str] = ("f16", "f16"),
    threads: int = 2,
) -> np.ndarray:
    with tempfile.TemporaryDirectory() as folder:
        if exact:
            write_float32_copy(model, model := Path(folder) / "float32.gguf")
        peer = Peer(model, len(ids), threads, exact=exact, cache=cache)
        rows = peer.logits(ids, last)
        peer.close()
        return rows


def judge(
    model: Path, ids: list[int], ours: np.ndarray, last: int = 0, cache: tuple[str, str] = ("f16", "f16")
) -> bool:
    exact = logits(model, ids, True, last)
    if ours.shape != exact.shape or not np.isfinite(ours).all():
        print(f"expected finite logits of shape {exact.shape}, got shape {ours.shape}")
        return False
    return accuracy.report(exact, ours, logits(model, ids, False, last, cache))


def bench(a: argparse.Namespace) -> dict[str, float]:
    """As llama-bench measures: random tokens, no sampling. The better attention mode counts."""
    best = {"prefill_tps": 0.0, "decode_tps": 0.0}
    if a.gpu and not L.llama_supports_gpu_offload():
        sys.exit('this llama.cpp has no GPU support: reinstall it with CMAKE_ARGS="-DGGML_CUDA=on"')
    # llama.cpp reads a KV cache with quantized values only with flash attention.
    for flash in (True, False) if a.ctv == "f16" else (True,):
        peer = Peer(
            a.model,
            (a.d + a.p + a.n + 32) * a.np,
            a.t,
            a.gpu,
            flash,
            sequences=a.np,
            cache=(a.ctk, a.ctv),
            step=2048 if a.gpu else 512,
            host_expert_layers=a.n_cpu_moe,
        )
        ids = np.random.default_rng(0).integers(3, peer.vocab_size, a.d + max(a.p, a.n, 32)).tolist()
        peer.feed(ids[: a.d + 32])
        steps = [[(ids[at], at, s) for s in range(a.np)] for at in range(a.d, a.d + a.n)]
        work: dict[str, tuple[int, Callable[[Any], None], list[Any]]] = {
            "prefill_tps": (a.p, peer.feed, [ids[a.d : a.d + a.p]]),
            "decode_tps": (a.n * a.np, peer.decode_all, steps),
        }
        for name, (count, run, batches) in work.items():
            rates = []
            for _ in range(a.r if count else 0):
                peer.truncate(a.d)
                start = time.perf_counter()
                for batch in batches:
                    run(batch)
                rates.append(count / (time.perf_counter() - start))
            best[name] = max(best[name], round(statistics.median(rates or [0]), 2))
        peer.close()
    return best


def quantize(source: Path, target: Path, mix: str) -> None:
    params = L.llama_model_quantize_default_params()
    params.ftype = getattr(L, f"LLAMA_FTYPE_MOSTLY_{mix}")
    if L.llama_model_quantize(bytes(source), bytes(target), ctypes.byref(params)):
        sys.exit(f"llama.cpp cannot quantize {source} to {mix}")


def main() -> None:
    p = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    p.add_argument("verb", choices=["bench", "logits", "judge", "tokenize", "quantize"])
    p.add_argument("model", type=Path)
    p.add_argument("rest", nargs="*", type=Path)
    for flag, default in {
        "-p": 512,
        "-n": 128,
        "-d": 0,
        "-t": 2,
        "-r": 3,
        "-np": 1,
        "--n-cpu-moe": 0,
        "--last": 0,
        "-ctk": "f16",
        "-ctv": "f16",
    }.items():
        p.add_argument(flag, type=type(default), default=default)
    for flag in ("--gpu", "--exact", "--verbose"):
        p.add_argument(flag, action="store_true")
    a = p.parse_args()
    if a.d and a.np > 1:
        p.error("-d works with one sequence only")
    if a.verb == "bench":
        print(json.dumps(bench(a)))
    elif a.verb == "tokenize":
        print(*Peer(a.model, 0, vocab_only=True).tokenize(a.rest[0].read_bytes()))
    elif a.verb == "quantize":
        quantize(a.model, a.rest[0], str(a.rest[1]))
    else:
        ids = [int(word) for word in a.rest[0].read_text().split()]
        if a.verb == "logits":
            np.save(a.rest[1], logits(a.model, ids, a.exact, a.last, (a.ctk, a.ctv)))
        elif not judge(a.model, ids, np.load(a.rest[1]), a.last, (a.ctk, a.ctv)):
            sys.exit(1)


if __name__ == "__main__":
    main()
