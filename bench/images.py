#!/usr/bin/env python3
"""Checks and times a vision model against llama.cpp's libmtmd.

images.py judge MODEL MMPROJ IMAGE.png       the accuracy rule, on a text about the image
images.py speed MODEL MMPROJ IMAGE [-t 2]    the time to the first token
images.py pauses MODEL MMPROJ IMAGE [-t 2]   another stream's longest pause meanwhile

MODEL and MMPROJ are GGUF files. The commands come from $SINTER_BIN, or target/release.
"""

import argparse
import base64
import json
import subprocess
import sys
import tempfile
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import accuracy
import numpy as np
from peer_vision import Seer
from serving import BIN, compile_plan, post, serving

CONTEXT = 4096
BEFORE = b"<|im_start|>User:"
QUESTION = b"What is this?<end_of_utterance>\nAssistant:"
ANSWER = b" The picture shows a page with a few printed words, and some shapes in bright colours below them."


def judge(model: Path, projector: Path, image: Path, plan: Path, threads: int) -> bool:
    exact = Seer(model, projector, CONTEXT, threads, exact=True)
    before, after = exact.tokenize(BEFORE), exact.tokenize(QUESTION + ANSWER)
    prompt = before, image, after, len(after)
    expected, theirs = exact.see(*prompt)[1], Seer(model, projector, CONTEXT, threads).see(*prompt)[1]
    ids, output = plan.with_suffix(".ids"), plan.with_suffix(".npy")
    ids.write_text(str([*before, -1, *after]))
    flags = f"--ids {ids} --image {image} --last {len(after)} -o {output} -t {threads}"
    subprocess.run([BIN / "sinter-run", "logits", plan, *flags.split()], check=True)
    return accuracy.report(expected, np.load(output), theirs)


def longest_pause(url: str, **request: object) -> float:
    """Between the tokens of a stream, while the request is answered."""
    fields = {"prompt": "Once", "stream": True, "ignore_eos": True, "max_tokens": CONTEXT // 2}
    with urllib.request.urlopen(f"{url}/v1/completions", json.dumps(fields).encode()) as stream:
        next(stream)
        with ThreadPoolExecutor() as pool:
            reply, times = pool.submit(post, f"{url}/v1/chat/completions", **request), [time.perf_counter()]
            while not reply.done() and stream.readline():
                times.append(time.perf_counter())
            reply.result()
    return float(np.diff(times).max())


def speed(model: Path, projector: Path, image: Path, plan: Path, threads: int, pauses: bool) -> None:
    """Both times run from the file's bytes to the first logits. Each server is new, so nothing is cached."""
    url = f"data:image/png;base64,{base64.b64encode(image.read_bytes()).decode()}"
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What is this?"}]
    request = {"messages": [{"role": "user", "content": content}], "max_tokens": 1}
    with serving(plan, f"--threads={threads}") as address:
        if pauses:
            text = [{"role": "user", "content": "word " * 1000}]
            beside = longest_pause(address, messages=text, max_tokens=1), longest_pause(address, **request)
            print("longest pause: {:.2f} s beside a long prompt, {:.2f} s beside the image".format(*beside))
            return
        post(f"{address}/v1/completions", prompt="Once", max_tokens=1)
        start = time.perf_counter()
        tokens = post(f"{address}/v1/chat/completions", **request)["usage"]["prompt_tokens"]
        print(f"Sinter: {time.perf_counter() - start:.2f} s for {tokens} tokens", flush=True)
    for flash in True, False:
        seer = Seer(model, projector, CONTEXT, threads, flash)
        before, after = seer.tokenize(BEFORE), seer.tokenize(QUESTION)
        seer.feed(before)
        start = time.perf_counter()
        seer.see(before, image, after, 1)
        print(
            f"llama.cpp, {'flash' if flash else 'plain'} attention: {time.perf_counter() - start:.2f} s",
            flush=True,
        )


def main() -> None:
    p = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    p.add_argument("verb", choices=["judge", "speed", "pauses"])
    for name in "model", "projector", "image":
        p.add_argument(name, type=Path)
    p.add_argument("-t", type=int, default=2)
    p.add_argument("--plan", type=Path, help="one that was compiled from these files, with -np 2")
    a = p.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        flags = "--mmproj", str(a.projector), "-np", "2"
        plan = a.plan or compile_plan(str(a.model), Path(folder) / "model.plan", *flags)
        if a.verb == "judge":
            sys.exit(not judge(a.model, a.projector, a.image, plan, a.t))
        speed(a.model, a.projector, a.image, plan, a.t, a.verb == "pauses")


if __name__ == "__main__":
    main()
