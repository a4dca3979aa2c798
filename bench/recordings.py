"""What the scripts that write and read tests/recorded share. record_test_data.py describes its formats."""

import json
import subprocess
from collections.abc import Iterable
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
RECORDED = ROOT / "tests" / "recorded"
# A logit is recorded as a count of these steps.
STEPS_PER_UNIT = 2048


def checksum(words: Iterable[int]) -> int:
    """FNV-1a over whole words, as in tests/src/file.rs."""
    total = 0xCBF29CE484222325
    for word in words:
        total = (total ^ word) * 0x100000001B3 % 2**64
    return total


def write_test_models(folder: Path) -> Any:
    """Gives their list."""
    command = ["cargo", "run", "--quiet", "--example", "write_test_models", "--", str(folder)]
    return json.loads(subprocess.check_output(command, cwd=ROOT))
