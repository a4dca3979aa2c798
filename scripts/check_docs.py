#!/usr/bin/env python3
"""Check that the links in Markdown pages lead somewhere, and that the flags in them exist.

    check_docs.py target/debug [PAGE...]        by default, every page of the repository

| Where a flag stands                 | What must take it                                              |
|-------------------------------------|----------------------------------------------------------------|
| After `sinter X` or `sinter-run X`  | That command, unless the page shows the error that it gives    |
| After one of the project's scripts  | That script                                                    |
| After another program               | Nothing                                                        |
| Alone, in prose                     | Any command or script; or it is in FOREIGN_FLAGS; or it is one |
|                                     | of llama.cpp's, which `sinter serve` refuses by name           |

Links to other sites are not followed.
"""

import argparse
import ast
import fnmatch
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from urllib.parse import unquote, urlsplit

from markdown_it import MarkdownIt
from markdown_it.token import Token
from mdit_py_plugins.anchors import anchors_plugin

ROOT = Path(__file__).resolve().parent.parent
PROGRAMS = ("sinter", "sinter-run")
SCRIPTS = {
    path.name: path for glob in ("bench/*.py", "scripts/*.py", "examples/*/*.py") for path in ROOT.glob(glob)
}
# These shell scripts pass their arguments on.
WRAPPERS = {"scripts/bench": SCRIPTS["compare.py"], "scripts/gpu-check": SCRIPTS["gpu.py"]}
# Flags that prose names without their program.
FOREIGN_FLAGS = {
    "cargo": ("--ignored", "--nocapture", "--no-default-features", "--release"),
}

# A final star stands for every flag that starts so.
FLAG = re.compile(r"--?[A-Za-z][\w-]*\*?")
MARKDOWN = MarkdownIt("commonmark").enable("table").use(anchors_plugin, max_level=6)


@dataclass(frozen=True)
class Command:
    """A subcommand of a built program. The program itself says which flags it takes."""

    program: Path
    name: str

    def __str__(self) -> str:
        return f"{self.program.name} {self.name}"

    def lists(self, flag: str) -> bool:
        return bool(fnmatch.filter(listed_flags(self), flag))

    def takes(self, flag: str) -> bool:
        if self.lists(flag):
            return True
        # The help leaves out most of llama.cpp's spellings.
        answer = self.ask(flag)
        return (
            answer.returncode == 0 or re.search("value is required|invalid value", answer.stderr) is not None
        )

    def refuses_by_name(self, flag: str) -> bool:
        return "is not supported" in self.ask(flag).stderr

    def ask(self, flag: str) -> subprocess.CompletedProcess[str]:
        # The flag may take the first as its value. The second keeps the command from running.
        return run(self.program, self.name, flag, "--help", "--help")


@dataclass(frozen=True)
class Script:
    """A Python script. It is read and not run, since most need llama.cpp."""

    path: Path

    def __str__(self) -> str:
        return str(self.path.relative_to(ROOT))

    def takes(self, flag: str) -> bool:
        return flag in ("-h", "--help") or flag in declared_flags(self.path)


@dataclass(frozen=True)
class Snippet:
    """A command line or a piece of code in prose, and what the page says that it prints."""

    line: int
    words: Sequence[str]
    output: str = ""


@cache
def run(program: Path, *words: str) -> subprocess.CompletedProcess[str]:
    # Without an environment, no LLAMA_ARG_* variable can change the answer.
    return subprocess.run([program, *words], stdin=subprocess.DEVNULL, capture_output=True, text=True, env={})


@cache
def listed_flags(command: Command) -> list[str]:
    headings = re.findall(r"^ {2,6}(-.*)", run(command.program, command.name, "--help").stdout, re.MULTILINE)
    return flags_in(" ".join(headings).split())


def commands_of(program: Path) -> list[Command]:
    listing = run(program, "--help").stdout.split("Commands:\n")[1].split("\n\n")[0]
    names = [line.split()[0] for line in listing.splitlines()]
    return [Command(program, name) for name in names if name != "help"]


@cache
def declared_flags(script: Path) -> set[str]:
    """The flags that a script gives to `add_argument`: directly, in a loop, or through serving.py."""
    nodes = list(ast.walk(ast.parse(script.read_text())))
    calls = [n for n in nodes if isinstance(n, ast.Expr | ast.For) and ".add_argument(" in ast.unparse(n)]
    looped_over = {
        ast.unparse(call.iter).removesuffix(".items()") for call in calls if isinstance(call, ast.For)
    }
    tables = [n for n in nodes if isinstance(n, ast.Assign) and ast.unparse(n.targets[0]) in looped_over]
    values = [n.value for part in (*calls, *tables) for n in ast.walk(part) if isinstance(n, ast.Constant)]
    flags = {value for value in values if isinstance(value, str) and FLAG.fullmatch(value)}
    if any(isinstance(node, ast.Attribute) and node.attr == "add_commands_flag" for node in nodes):
        flags |= declared_flags(SCRIPTS["serving.py"])
    return flags


@cache
def parse(page: Path) -> list[Token]:
    return MARKDOWN.parse(page.read_text(encoding="utf-8-sig"))


def tokens(page: Path) -> Iterator[tuple[int, Token]]:
    """Every block and inline token, with its line."""
    line = 0
    for block in parse(page):
        line = block.map[0] + 1 if block.map else line
        yield line, block
        for token in block.children or ():
            line += token.type == "softbreak"
            yield line, token


def link_faults(page: Path) -> Iterator[tuple[int, str]]:
    for line, token in tokens(page):
        address = str(token.attrGet("href") or token.attrGet("src") or "")
        url = urlsplit(address)
        if not address or url.scheme or url.netloc:
            continue
        target = page.parent / unquote(url.path) if url.path else page
        if not target.exists():
            yield line, f"{address}: there is no such file"
        elif url.fragment and target.suffix == ".md":
            anchors = {heading.attrGet("id") for heading in parse(target.resolve())}
            if unquote(url.fragment) not in anchors:
                yield line, f"{address}: there is no such heading"


def shell_words(text: str) -> list[str]:
    """Raises ValueError where the text ends in a quotation or a backslash."""
    lexer = shlex.shlex(text, posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    return list(lexer)


def block_snippets(first_line: int, block: Token) -> Iterator[Snippet]:
    """In a `console` block, commands follow a `$`. In a shell's block, every line is one."""
    lines = block.content.splitlines()
    index = 0
    while index < len(lines):
        start, text = index, lines[index]
        index += 1
        if block.info == "console" and not text.startswith("$ "):
            continue
        while True:
            try:
                words = shell_words(text.removeprefix("$ "))
                break
            except ValueError:
                if index == len(lines):
                    words = text.split()
                    break
                text = text.removesuffix("\\") + " " + lines[index]
                index += 1
        output = lines[index] if block.info == "console" and index < len(lines) else ""
        yield Snippet(first_line + start, words, output)


def snippets(page: Path) -> Iterator[Snippet]:
    for line, token in tokens(page):
        if token.type == "code_block":
            yield from block_snippets(line, token)
        elif token.type == "fence" and token.info in ("", "sh", "bash", "console"):
            yield from block_snippets(line + 1, token)
        elif token.type == "code_inline":
            yield Snippet(line, re.findall(r"[|()]|[^\s|()]+", token.content))
        elif token.type == "text":
            yield Snippet(line, re.findall(r"(?<![\w-])--[a-z][\w-]*", token.content))


def split_at(words: Sequence[str], separators: set[str]) -> list[list[str]]:
    parts: list[list[str]] = [[]]
    for word in words:
        if word in separators:
            parts.append([])
        else:
            parts[-1].append(word)
    return parts


def flags_in(words: Sequence[str]) -> list[str]:
    names = (word.strip("[],").partition("=")[0] for word in words)
    return [name for name in names if FLAG.fullmatch(name)]


class FlagChecker:
    def __init__(self, folder: Path) -> None:
        self.commands = [command for name in PROGRAMS for command in commands_of(folder / name)]
        self.server = Command(folder / "sinter", "serve")

    def faults(self, page: Path) -> Iterator[tuple[int, str]]:
        for snippet in snippets(page):
            for words in split_at(snippet.words, {"|", "||", "&", "&&", ";", "(", ")", "<("}):
                for fault in self.command_faults(words, snippet.output) if words else ():
                    yield snippet.line, fault

    def command_faults(self, words: list[str], output: str) -> Iterator[str]:
        # What follows `--` is for another program.
        own, *passed_on = split_at(words, {"--"})
        takers, arguments = self.find_takers(own)
        if takers is None:
            if flags_in(words[:1]):
                yield from (
                    f"{flag}: no command has this flag" for flag in flags_in(words) if self.lacks(flag)
                )
            return
        if not takers:
            yield f"{' '.join(own)}: there is no such command"
            return
        for flag in flags_in(arguments):
            is_shown_refused = output.startswith("error:") and flag in output
            if not is_shown_refused and not any(taker.takes(flag) for taker in takers):
                yield f"{flag}: `{takers[0]}` has no such flag"
        for part in passed_on:
            yield from self.command_faults(part, output) if part else ()

    def find_takers(self, words: list[str]) -> tuple[Sequence[Command | Script] | None, list[str]]:
        """What the words may run, and its arguments. None if that is not part of the project."""
        # Prose may leave the program out, as in `generate --chat`.
        if named := [command for command in self.commands if words[:1] == [command.name]]:
            return named, words[1:]
        if words[:1] == ["cargo"]:
            return None, []
        for index, word in enumerate(words):
            name, rest = Path(word).name, words[index + 1 :]
            if script := WRAPPERS.get(word) or SCRIPTS.get(name):
                return [Script(script)], rest
            if name in PROGRAMS:
                own = [command for command in self.commands if command.program.name == name]
                if rest and re.fullmatch("[a-z]+", rest[0]) and rest[0] != "help":
                    return [command for command in own if command.name == rest[0]], rest
                return own, rest
            if not re.fullmatch(r"\w+=.*|\S*python3?|sudo|time|env", word):
                break
        return None, []

    def lacks(self, flag: str) -> bool:
        return not (
            any(flag in flags for flags in FOREIGN_FLAGS.values())
            or any(command.lists(flag) for command in self.commands)
            or any(Script(path).takes(flag) for path in SCRIPTS.values())
            or self.server.refuses_by_name(flag)
            or any(command.takes(flag) for command in self.commands)
        )


def all_pages() -> list[Path]:
    git = ["git", "ls-files", "--cached", "--others", "--exclude-standard", "-z", "*.md"]
    names = subprocess.run(git, cwd=ROOT, check=True, capture_output=True, text=True).stdout
    return [page for name in names.split("\0") if (page := ROOT / name).is_file()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, help="where sinter and sinter-run are")
    parser.add_argument("pages", type=Path, nargs="*")
    arguments = parser.parse_args()
    pages = arguments.pages or all_pages()
    for path in [*(arguments.folder / name for name in PROGRAMS), *pages]:
        if not path.is_file():
            parser.error(f"there is no file {path}")

    checker = FlagChecker(arguments.folder.resolve())
    faults = [
        f"{os.path.relpath(page)}:{line}: {fault}"
        for page in pages
        for line, fault in sorted({*link_faults(page), *checker.faults(page)})
    ]
    print(*faults, f"{len(pages)} pages, {len(faults)} faults", sep="\n")
    sys.exit(1 if faults else 0)


if __name__ == "__main__":
    main()
