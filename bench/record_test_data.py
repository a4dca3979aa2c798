#!/usr/bin/env python3
"""Record what llama.cpp and the gguf package make of the models in tests/, in tests/recorded.

    record_test_data.py            every model; needed after any change to tests/src
    record_test_data.py qwen2      only the named ones

NAME.logits holds a checksum of the model and its ids (u64), the median and the worst KL divergence
of llama.cpp from the exact logits (two f32), and those logits (i16, in 2048ths), all little-endian.
NAME.pooled holds such a checksum, llama.cpp's relative error (f32), and the exact vector or score of each
text (f32).
NAME.vision holds such a checksum, and then for each picture: the count of its rows' numbers and llama.cpp's
relative error in them (two f32), the exact numbers (f16), and what NAME.logits has after its checksum.
tables.txt holds, for each weight type, a checksum of the values that gguf.dequantize gives.
The gguf wheel lacks the newest types, so put llama.cpp's gguf-py on PYTHONPATH.
"""

import argparse
import struct
import tempfile
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import peer
import peer_embedder
import peer_vision
from accuracy import divergence
from recordings import RECORDED, STEPS_PER_UNIT, checksum, write_test_models


def record_logits(folder: Path, case: dict[str, Any], rows: int) -> None:
    model, ids, cache = folder / f"{case['name']}.gguf", case["ids"], case["cache"]
    exact = peer.logits(model, ids, True, rows)
    theirs = divergence(exact, peer.logits(model, ids, False, rows, (cache, cache)))
    steps = np.round(exact * STEPS_PER_UNIT)
    if not (np.abs(steps).max() < 2**15 and np.isfinite(theirs).all()):
        raise ValueError(f"the logits of {case['name']} are too large to record")
    header = struct.pack("<Qff", case["checksum"], np.median(theirs), theirs.max())
    (RECORDED / f"{case['name']}.logits").write_bytes(header + steps.astype("<i2").tobytes())
    print(f"{case['name']:20} llama.cpp's median {np.median(theirs):.2e}, worst {theirs.max():.2e}")


def record_pooled(folder: Path, case: dict[str, Any]) -> None:
    model, copy = folder / f"embedder-{case['name']}.gguf", folder / "float32.gguf"
    peer.write_float32_copy(model, copy)
    exact = peer_embedder.Embedder(copy, flash=False).run(case["texts"])
    theirs = peer_embedder.Embedder(model).run(case["texts"])
    error = np.linalg.norm(theirs - exact) / np.linalg.norm(exact)
    header = struct.pack("<Qf", case["checksum"], error)
    (RECORDED / f"{case['name']}.pooled").write_bytes(header + exact.astype("<f4").tobytes())
    print(f"{case['name']:20} llama.cpp's error {error:.2e}")


def record_vision(folder: Path, case: dict[str, Any]) -> None:
    name, data = case["name"].removeprefix("vision-"), struct.pack("<Q", case["checksum"])
    files = folder / f"seer-{name}.gguf", folder / f"mmproj-{name}.gguf"
    seers = [peer_vision.Seer(*files, 512, exact=exact, tokens=case["tokens"]) for exact in (True, False)]
    for picture in sorted(folder.glob("picture-*.png")):
        prompt = case["before"], picture, case["after"], len(case["after"])
        (rows, logits), (their_rows, their_logits) = (seer.see(*prompt) for seer in seers)
        error = np.linalg.norm(their_rows - rows) / np.linalg.norm(rows)
        theirs = divergence(logits, their_logits)
        data += struct.pack("<ff", rows.size, error) + rows.astype("<f2").tobytes()
        data += struct.pack("<ff", np.median(theirs), theirs.max())
        data += np.round(STEPS_PER_UNIT * logits).astype("<i2").tobytes()
        print(f"{case['name']:24} llama.cpp's error {error:.2e}, median {np.median(theirs):.2e}")
    (RECORDED / f"{name}.vision").write_bytes(data)


def table_checksum(model: Path, rows: int) -> int:
    table = next(t for t in gguf.GGUFReader(model).tensors if t.name == "token_embd.weight")
    # Adding zero makes -0 and 0 the same.
    values = gguf.dequantize(table.data[:rows], table.tensor_type) + np.float32(0)
    return checksum(values.view(np.uint32).ravel().tolist())


def main() -> None:
    p = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    p.add_argument("names", nargs="*")
    names = p.parse_args().names
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        listed = write_test_models(folder)
        if unknown := set(names) - {
            case["name"] for case in listed["cases"] + listed["embedders"] + listed["seers"]
        }:
            p.error(f"no model is called {', '.join(sorted(unknown))}")
        for case in listed["cases"]:
            if not names or case["name"] in names:
                record_logits(folder, case, listed["rows"])
        for case in listed["embedders"]:
            if not names or case["name"] in names:
                record_pooled(folder, case)
        for case in listed["seers"]:
            if not names or case["name"] in names:
                record_vision(folder, case)
        sums = {t: table_checksum(folder / f"table-{t}.gguf", listed["table_rows"]) for t in listed["types"]}
        (RECORDED / "tables.txt").write_text("".join(f"{t} {value:016x}\n" for t, value in sums.items()))


if __name__ == "__main__":
    main()
