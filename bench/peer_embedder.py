"""llama.cpp's pooled rows, with as many texts in a batch as fit, as llama-embedding packs them."""

import sys
from pathlib import Path

import llama_cpp as L
import numpy as np
from peer import Peer

RANK = 4
MOST_TEXTS = 64


class Embedder(Peer):
    def __init__(self, path: Path, threads: int = 2, flash: bool = True, step: int = 512) -> None:
        L.llama_backend_init()
        self.model = L.llama_model_load_from_file(str(path).encode(), L.llama_model_default_params())
        if not self.model:
            sys.exit(f"llama.cpp cannot load {path}")
        self.vocab = L.llama_model_get_vocab(self.model)
        cp = L.llama_context_default_params()
        cp.n_ctx = cp.n_batch = cp.n_ubatch = self.step = step
        cp.n_threads, cp.n_threads_batch, cp.n_seq_max = threads, threads, MOST_TEXTS
        cp.embeddings, cp.kv_unified, cp.flash_attn_type = True, True, int(flash)
        cp.type_k = cp.type_v = L.GGML_TYPE_F16 if flash else L.GGML_TYPE_F32
        self.context = L.llama_init_from_model(self.model, cp)
        if not self.context:
            sys.exit(f"llama.cpp cannot run {path} with these settings")
        self.batch = L.llama_batch_init(step, 0, 1)
        ranks = L.llama_pooling_type(self.context) == RANK
        self.width = 1 if ranks else L.llama_model_n_embd(self.model)

    def run(self, texts: list[list[int]]) -> np.ndarray:
        """A vector, not normalized, or a score for each text."""
        rows: list[np.ndarray] = []
        while len(rows) < len(texts):
            waiting = texts[len(rows) :][:MOST_TEXTS]
            fitting = int((np.cumsum([len(text) for text in waiting]) <= self.step).sum())
            rows += self.run_batch(waiting[: max(fitting, 1)])
        return np.stack(rows)

    def run_batch(self, texts: list[list[int]]) -> list[np.ndarray]:
        if memory := L.llama_get_memory(self.context):
            L.llama_memory_clear(memory, False)
        self.decode_all([(id_, at, s) for s, text in enumerate(texts) for at, id_ in enumerate(text)])
        pooled = (L.llama_get_embeddings_seq(self.context, s) for s in range(len(texts)))
        return [np.ctypeslib.as_array(row, (self.width,)).copy() for row in pooled]
