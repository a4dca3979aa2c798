"""llama.cpp's libmtmd, as the baseline and the oracle for images."""

import ctypes
import sys
import tempfile
from pathlib import Path

import llama_cpp as L
import numpy as np
import peer
from llama_cpp import mtmd_cpp as M

TEXT_CHUNK = 0


class Seer(peer.Peer):
    def __init__(
        self,
        model: Path,
        projector: Path,
        context: int,
        threads: int = 2,
        flash: bool = True,
        exact: bool = False,
        tokens: list[int] | None = None,
    ) -> None:
        """`tokens` has the least and the most of an image."""
        self.folder = tempfile.TemporaryDirectory()
        if exact:
            peer.write_float32_copy(model, model := Path(self.folder.name) / "model.gguf")
            peer.write_float32_copy(projector, projector := Path(self.folder.name) / "mmproj.gguf")
        super().__init__(model, context, threads, flash=flash, exact=exact)
        M.mtmd_helper_log_set(peer.LOG_CALLBACK, None)
        params = M.mtmd_context_params_default()
        params.use_gpu, params.warmup, params.n_threads = False, False, threads
        params.flash_attn_type = int(flash and not exact)
        params.image_min_tokens, params.image_max_tokens = tokens or (-1, -1)
        self.encoder = M.mtmd_init_from_file(bytes(projector), self.model, params)
        if not self.encoder:
            sys.exit(f"llama.cpp cannot load {projector}")

    def see(
        self, before: list[int], image: Path, after: list[int], last: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """The rows of an image between two texts, and the logits of the last ids."""
        self.truncate(0)
        self.feed(before)
        chunks, position, rows = self.cut(image), L.llama_pos(len(before)), []
        for index in range(M.mtmd_input_chunks_size(chunks)):
            chunk = M.mtmd_input_chunks_get(chunks, index)
            arguments = position.value, 0, 512, False, ctypes.byref(position)
            if M.mtmd_helper_eval_chunk_single(self.encoder, self.context, chunk, *arguments):
                sys.exit(f"llama.cpp cannot run {image}")
            if M.mtmd_input_chunk_get_type(chunk) != TEXT_CHUNK:
                count = M.mtmd_input_chunk_get_n_tokens(chunk) * L.llama_model_n_embd_inp(self.model)
                rows.append(np.ctypeslib.as_array(M.mtmd_get_output_embd(self.encoder), (count,)).copy())
        M.mtmd_input_chunks_free(chunks)
        self.decode_all([(token, position.value + at, 0) for at, token in enumerate(after)])
        logits = np.ctypeslib.as_array(L.llama_get_logits(self.context), (len(after), self.vocab_size))
        return np.concatenate(rows), logits[-last:].copy()

    def cut(self, image: Path) -> M.mtmd_input_chunks_p:
        bitmap = M.mtmd_helper_bitmap_init_from_file(self.encoder, bytes(image), False)
        marker, chunks = M.mtmd_default_marker(), M.mtmd_input_chunks_init()
        text = M.mtmd_input_text(marker, len(marker), False, True)
        bitmaps = (M.mtmd_bitmap_p_ctypes * 1)(bitmap)
        if not bitmap or not chunks or M.mtmd_tokenize(self.encoder, chunks, ctypes.byref(text), bitmaps, 1):
            sys.exit(f"llama.cpp cannot read {image}")
        M.mtmd_bitmap_free(bitmap)
        return chunks
