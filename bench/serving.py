"""Starts `sinter-run serve` on loopback and talks to it, for the scripts that test and time the server."""

import argparse
import http.client
import json
import os
import re
import subprocess
import sys
import urllib.request
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
BIN = Path(os.environ.get("SINTER_BIN", ROOT / "target" / "release"))
PATIENCE_SECONDS = 600

Json = dict[str, Any]


@dataclass
class Server:
    process: subprocess.Popen[str]
    port: int
    key: str = ""

    def get(self, path: str) -> str:
        with closing(connect(self.port)) as connection:
            connection.request("GET", path, headers={"X-Api-Key": self.key})
            return connection.getresponse().read().decode()

    def metrics(self) -> dict[str, float]:
        lines = (line.split() for line in self.get("/metrics").splitlines() if not line.startswith("#"))
        return {name.removeprefix("sinter_"): float(value) for name, value in lines}

    def threads(self) -> list[str]:
        return [path.read_text().strip() for path in Path(f"/proc/{self.process.pid}/task").glob("*/comm")]

    def memory_mib(self, kind: str) -> float:
        """`RssAnon` is private memory, and `VmHWM` the peak of all, mapped weights included."""
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.partition(f"{kind}:")[2].split()[0]) / 1024


def add_commands_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--commands", type=Path, default=BIN, help="the folder of sinter-run")


def compile_plan(model: str, plan: Path, *flags: str) -> Path:
    subprocess.run([BIN / "sinter", "compile", model, "-o", plan, *flags], check=True, capture_output=True)
    return plan


@contextmanager
def serve(commands: Path, plan: Path, *flags: object) -> Iterator[Server]:
    """The server is on a free port and has loaded its plan. `flags` may name further plans."""
    words = [str(word) for word in (commands / "sinter-run", "serve", plan, "--port", 0, *flags)]
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as process:
        try:
            for line in process.stderr or ():
                if address := re.search(r"http://127\.0\.0\.1:(\d+)", line):
                    yield Server(process, int(address[1]))
                    return
                print(line, end="", file=sys.stderr)
            sys.exit("error: the server did not start")
        finally:
            process.kill()


@contextmanager
def serving(plan: Path, *flags: object) -> Iterator[str]:
    """The URL of a server without a log."""
    with serve(BIN, plan, *flags, "--log-disable") as server:
        yield f"http://127.0.0.1:{server.port}"


def post(url: str, **fields: object) -> Any:
    with urllib.request.urlopen(url, json.dumps(fields).encode()) as reply:
        return json.load(reply)


def connect(port: int) -> http.client.HTTPConnection:
    return http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE_SECONDS)


def send(connection: http.client.HTTPConnection, path: str, body: Json) -> None:
    connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})


def usage_of(response: http.client.HTTPResponse) -> Json:
    """Reads a reply, streamed or not, and raises ValueError unless it is whole."""
    text = response.read().decode()
    if response.status != 200:
        raise ValueError(f"status {response.status}")
    if response.headers.get_content_type() == "text/event-stream":
        if not text.endswith("data: [DONE]\n\n"):
            raise ValueError("a stream was cut off")
        text = text.rsplit("\n\n", 3)[-3].removeprefix("data: ")
    usage: Json = json.loads(text)["usage"]
    return usage
