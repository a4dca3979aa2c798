#!/usr/bin/env python3
"""check_docs.py finds each kind of fault, and no other.

test_check_docs.py target/debug
"""

import sys
import tempfile
import unittest
from pathlib import Path

from check_docs import FlagChecker, link_faults

GOOD = """\
# `sinter-run` and GPUs

[Here](#sinter-run-and-gpus), [there](page.md#sinter-run-and-gpus) and [elsewhere](https://example.org/#none).
`-ngl 9`, `--dry-*`, `--rpc`, `--ignored`, `generate --chat` and `nvidia-smi --any`.

```sh
sinter compile m.gguf -np 2 --json | jq --any
scripts/bench m.gguf --rounds 2 -- --cpu-codegen cranelift
```

```console
$ sinter serve m.gguf --rpc host
error: --rpc is not supported
```
"""

BAD = {
    "[a](none.md)": "none.md: there is no such file",
    "![a](none.png)": "none.png: there is no such file",
    "[a](page.md#none)": "page.md#none: there is no such heading",
    "| A |\n|---|\n| [a](#none) |": "#none: there is no such heading",
    "`--none 3`": "--none: no command has this flag",
    "`--none-*`": "--none-*: no command has this flag",
    "Give --none.": "--none: no command has this flag",
    "`sinter none`": "sinter none: there is no such command",
    "    sinter compile m.gguf --temp 0": "--temp: `sinter compile` has no such flag",
    "```sh\nA=1 sinter-run serve m.plan \\\n  -ngl 9\n```": "-ngl: `sinter-run serve` has no such flag",
    "```console\n$ sinter serve m.gguf --rpc host\nserving\n```": "--rpc: `sinter serve` has no such flag",
    "`python bench/make_model.py --json`": "--json: `bench/make_model.py` has no such flag",
    "`scripts/bench m.gguf -- --none`": "--none: no command has this flag",
}


class Pages(unittest.TestCase):
    def faults(self, text):
        page = Path(self.enterContext(tempfile.TemporaryDirectory())) / "page.md"
        page.write_text(text)
        return [fault for _, fault in (*link_faults(page), *CHECKER.faults(page))]

    def test_a_good_page_passes(self):
        self.assertEqual(self.faults(GOOD), [])

    def test_each_fault_is_named(self):
        for text, fault in BAD.items():
            with self.subTest(text):
                self.assertEqual(self.faults(text), [fault])


if __name__ == "__main__":
    CHECKER = FlagChecker(Path(sys.argv.pop(1)).resolve())
    unittest.main()
