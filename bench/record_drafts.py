#!/usr/bin/env python3
"""Record what llama.cpp drafts for the pairs in tests/src/drafting.rs, in tests/recorded/drafts.json.

    record_drafts.py path/to/llama-server

For each pair it holds a checksum of both files, and each full round of a greedy answer: the position of
its first draft, and the drafts. They are read off the batches that the server logs.
"""

import argparse
import json
import os
import re
import socket
import subprocess
import tempfile
import time
import urllib.error
import urllib.request
from pathlib import Path
from typing import Any

from recordings import RECORDED, checksum, write_test_models

BATCH_ROW = re.compile(r" (\d+): id = +(\d+) \(.*\), pos = +(\d+),")


def log_of_answer(command: list[Any], body: dict[str, Any]) -> str:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    words = [str(word) for word in (*command, "--port", port, "--verbose")]
    request = urllib.request.Request(f"http://127.0.0.1:{port}/completion", json.dumps(body).encode())
    environment = {**os.environ, "LLAMA_BATCH_DEBUG": "2"}
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        with subprocess.Popen(words, stdout=log, stderr=log, env=environment) as server:
            while server.poll() is None:
                try:
                    urllib.request.urlopen(request).close()
                    server.terminate()
                    server.wait()
                except urllib.error.URLError as error:
                    if getattr(error, "code", 503) != 503:
                        server.kill()
                    time.sleep(0.2)
        log.seek(0)
        return log.read()


def rounds_in(log: str, drafts: int) -> list[tuple[int, list[int]]]:
    """The server names each round's size, and its next batch is the one that verifies it."""
    rounds = {}
    for part in log.split("generate_draft: ")[1:]:
        rows = [(int(token), int(position)) for _, token, position in BATCH_ROW.findall(part)[: 1 + drafts]]
        if f"#draft={drafts}," in part.partition("\n")[0]:
            rounds[rows[1][1]] = [token for token, _ in rows[1:]]
    return sorted(rounds.items())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("server", type=Path)
    server, lines = parser.parse_args().server, []
    with tempfile.TemporaryDirectory() as folder:
        listed = write_test_models(Path(folder))["drafting"]
        for pair in listed["pairs"]:
            files = [Path(folder, f"{role}-{pair['name']}.gguf") for role in ("target", "drafter")]
            files = [file for file in files if file.exists()]
            command = [server, *(word for each in zip(("-m", "-md"), files, strict=False) for word in each)]
            command += ["--spec-type", pair["spec_type"], "--spec-draft-n-max", listed["drafts"]]
            command += ["-c", 256, "-np", 1, "-t", 1, "-fa", "off", "--no-warmup"]
            body = {"prompt": listed["prompt"], "n_predict": listed["tokens"], "temperature": 0}
            log = log_of_answer([*command, "--chat-template", "chatml"], body)
            if not (rounds := rounds_in(log, listed["drafts"])):
                raise SystemExit(f"{log[-3000:]}\nerror: llama.cpp drafted nothing for {pair['name']}")
            total = checksum(b"".join(file.read_bytes() for file in files))
            lines.append(f'"{pair["name"]}": {json.dumps({"checksum": total, "rounds": rounds})}')
    (RECORDED / "drafts.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
