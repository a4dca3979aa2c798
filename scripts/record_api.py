#!/usr/bin/env python3
"""Prints a Rust program that uses every public item of a release, with the types that it has there.

The program is never run. A later Sinter that still compiles it has kept the release's API, wherever it has
moved the definitions. The items come from rustdoc's JSON, in the form that Rust 1.95 writes.
"""

import argparse
import json
import os
import re
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

Json = dict[str, Any]
# Where an item is defined: its crate, its modules and its name.
Home = tuple[str, ...]

PUBLIC_CRATES = ["compiler", "embedding", "gguf", "hub", "plan", "runtime", "server", "session", "text"]
STANDARD_CRATES = {"std", "core", "alloc"}
SERDE_CRATES = {"serde_core": "serde", "serde": "serde", "serde_json": "serde_json"}
# No program can name the first three as bounds, and the others follow from what a type happens to hold.
UNPROMISED_TRAITS = {"Freeze", "StructuralPartialEq", "UnsafeUnpin", "UnwindSafe", "RefUnwindSafe", "Drop"}


class Unnameable(Exception):
    """A type or a trait that no program can spell."""


def variant(value: Json | str) -> tuple[str, Any]:
    """The tag and the contents of one of rustdoc's enums."""
    return (value, None) if isinstance(value, str) else next(iter(value.items()))


class Crate:
    def __init__(self, file: Path) -> None:
        self.json: Json = json.loads(file.read_text())

    def item(self, number: int) -> Json:
        found: Json = self.json["index"][str(number)]
        return found

    def items(self, numbers: list[int | None]) -> list[Json]:
        """Those that are not hidden."""
        return [self.item(n) for n in numbers if n is not None and str(n) in self.json["index"]]

    def home(self, number: int) -> Home:
        if str(number) not in self.json["paths"]:
            raise Unnameable
        return tuple(self.json["paths"][str(number)]["path"])

    def exports(self, module: Json, path: str) -> Iterator[tuple[str, Home]]:
        for item in self.items(module["inner"]["module"]["items"]):
            kind, inner = variant(item["inner"])
            if kind == "module":
                yield from self.exports(item, f"{path}::{item['name']}")
            elif kind == "use" and inner["is_glob"]:
                yield from self.exports(self.item(inner["id"]), path)
            elif kind == "use":
                # A hidden item has no home.
                if str(inner["id"]) in self.json["paths"]:
                    yield f"{path}::{inner['name']}", self.home(inner["id"])
            else:
                yield f"{path}::{item['name']}", self.home(item["id"])


class Speller:
    """Writes the types of one crate as a program outside it would."""

    def __init__(self, crate: Crate, names: dict[Home, list[str]], this: str = "Self") -> None:
        self.crate, self.names, self.this = crate, names, this

    def path(self, path: Json) -> str:
        home = self.crate.home(path["id"])
        if home in self.names:
            name = self.names[home][0]
        elif home[0] in STANDARD_CRATES:
            name = "::".join(["std", *home[1 : 3 if "mpsc" in home else 2], home[-1]])
        elif home[0] in SERDE_CRATES:
            name = f"{SERDE_CRATES[home[0]]}::{home[-1]}"
        else:
            raise Unnameable
        return name + self.arguments(path["args"])

    def arguments(self, arguments: Json | None) -> str:
        kind, inner = variant(arguments or "none")
        if kind == "parenthesized":
            return f"({self.types(inner['inputs'])}){self.result(inner['output'])}"
        if kind == "none":
            return ""
        words = [each.get("lifetime") or self.type(each["type"]) for each in inner["args"]]
        words += [
            f"{c['name']} = {self.type(c['binding']['equality']['type'])}" for c in inner["constraints"]
        ]
        return angled(words)

    def types(self, types: list[Json]) -> str:
        return ", ".join(map(self.type, types))

    def result(self, ty: Json | None) -> str:
        return f" -> {self.type(ty)}" if ty else ""

    def bounds(self, bounds: list[Json]) -> str:
        return " + ".join(each.get("outlives") or self.path(each["trait_bound"]["trait"]) for each in bounds)

    def type(self, ty: Json) -> str:
        kind, inner = variant(ty)
        match kind:
            case "resolved_path":
                return self.path(inner)
            case "generic" | "primitive":
                return self.this if inner == "Self" else str(inner)
            case "tuple":
                return f"({self.types(inner)}{',' * (len(inner) == 1)})"
            case "slice":
                return f"[{self.type(inner)}]"
            case "array":
                return f"[{self.type(inner['type'])}; {inner['len']}]"
            case "borrowed_ref":
                lifetime = f"{inner['lifetime']} " if inner["lifetime"] else ""
                return f"&{lifetime}{'mut ' * inner['is_mutable']}{self.type(inner['type'])}"
            case "impl_trait":
                return f"impl {self.bounds(inner)}"
            case "dyn_trait":
                parts = [self.path(each["trait"]) for each in inner["traits"]]
                return f"(dyn {' + '.join(parts + [inner['lifetime']] * bool(inner['lifetime']))})"
        raise NotImplementedError(kind)

    def parameters(self, *generics: Json) -> list[str]:
        """The lifetimes, and then the types with their bounds."""
        lifetimes, types = [], []
        for parameter in (parameter for each in generics for parameter in each["params"]):
            kind, inner = variant(parameter["kind"])
            if kind == "lifetime":
                lifetimes.append(parameter["name"])
            elif not inner["is_synthetic"]:
                types.append(f"{parameter['name']}: {self.bounds(inner['bounds'])}".removesuffix(": "))
        if any(each["where_predicates"] for each in generics):
            raise NotImplementedError("where")
        return lifetimes + types


def angled(words: list[str]) -> str:
    return f"<{', '.join(words)}>" if words else ""


def with_lifetime(text: str, lifetime: str) -> str:
    """Puts it wherever one is elided."""
    return re.sub(r"&(?!')", f"&{lifetime} ", text).replace("'_", lifetime)


def function(parameters: list[str], rest: str) -> str:
    return f"const _: () = {{ fn uses{angled(parameters)}{rest} }};"


def call(speller: Speller, callee: str, item: Json, outer: list[Json]) -> str:
    """A function with the same signature that calls it."""
    inner = item["inner"]["function"]
    parameters = speller.parameters(*outer, inner["generics"])
    names = [name for name, _ in inner["sig"]["inputs"]]
    types = [speller.type(ty) for _, ty in inner["sig"]["inputs"]]
    result = speller.result(inner["sig"]["output"])
    if names[:1] == ["self"] and types[0].startswith("&") and not types[0].startswith("&'"):
        # The result borrows from `self`, which a free function must spell out.
        parameters, types[0] = ["'this", *parameters], f"&'this {types[0][1:]}"
        result = with_lifetime(result, "'this")
    declared = ", ".join(f"a{index}: {ty}" for index, ty in enumerate(types))
    body = f"{callee}({', '.join(f'a{index}' for index in range(len(types)))})"
    body = f"unsafe {{ {body} }}" if inner["header"]["is_unsafe"] else body
    return function(parameters, f"({declared}){result} {{ {body} }}")


def fields(crate: Crate, shape: Json | str) -> list[Json]:
    kind, inner = variant(shape)
    return [] if inner is None else crate.items(inner if kind == "tuple" else inner["fields"])


def has_unseen_fields(shape: Json | str) -> bool:
    kind, inner = variant(shape)
    return inner is not None and (None in inner if kind == "tuple" else inner["has_stripped_fields"])


def uses_of_type(speller: Speller, name: str, item: Json) -> Iterator[str]:
    crate, (kind, inner) = speller.crate, variant(item["inner"])
    parameters = speller.parameters(inner["generics"])
    this = name + angled([parameter["name"] for parameter in inner["generics"]["params"]])
    impls = [each["inner"]["impl"] for each in crate.items(inner["impls"])]
    can_grow = "non_exhaustive" in item["attrs"]
    if kind == "struct":
        seen = fields(crate, inner["kind"])
        for field in seen:
            ty = speller.type(field["inner"]["struct_field"])
            yield function(parameters, f"(it: {this}) -> *const {ty} {{ &raw const it.{field['name']} }}")
        has_default = any(each["trait"] and each["trait"]["path"] == "Default" for each in impls)
        if not can_grow and not has_unseen_fields(inner["kind"]):
            listed = ", ".join(f"{field['name']}: it.{field['name']}" for field in seen)
            yield function(parameters, f"(it: {this}) -> {this} {{ {name} {{ {listed} }} }}")
        elif not can_grow and seen and has_default:
            # Settings have a hidden field, so that a literal must end with the default.
            yield function(parameters, f"() -> {this} {{ {name} {{ ..Default::default() }} }}")
    else:
        cases = crate.items(inner["variants"])
        yield from (use_of_case(speller, parameters, name, this, case) for case in cases)
        if not can_grow and not inner["has_stripped_variants"]:
            patterns = " | ".join(f"{name}::{case['name']} {{ .. }}" for case in cases)
            yield function(parameters, f"(it: {this}) {{ match it {{ {patterns} => {{}} }} }}")
    for each in impls:
        if each["blanket_impl"] is None and not each["is_negative"]:
            yield from uses_of_impl(speller, each)


def use_of_case(speller: Speller, parameters: list[str], name: str, this: str, case: Json) -> str:
    """Builds a variant. One that may gain fields, or that holds a hidden type, is only matched."""
    seen, path = fields(speller.crate, case["inner"]["variant"]["kind"]), f"{name}::{case['name']}"
    if "non_exhaustive" not in case["attrs"]:
        with suppress(Unnameable):
            types = [speller.type(field["inner"]["struct_field"]) for field in seen]
            declared = ", ".join(f"a{index}: {ty}" for index, ty in enumerate(types))
            listed = ", ".join(f"{field['name']}: a{index}" for index, field in enumerate(seen))
            return function(parameters, f"({declared}) -> {this} {{ {path} {{ {listed} }} }}")
    named = "".join(f"{field['name']}: _, " for field in seen)
    return function(parameters, f"(it: {this}) {{ matches!(it, {path} {{ {named}.. }}); }}")


def uses_of_impl(speller: Speller, impl: Json) -> Iterator[str]:
    crate = speller.crate
    if impl["trait"] is None:
        this = speller.type(impl["for"])
        for member in crate.items(impl["items"]):
            within, callee = Speller(crate, speller.names, this), f"<{this}>::{member['name']}"
            if "function" in member["inner"]:
                yield call(within, callee, member, [impl["generics"]])
            else:
                yield f"const _: {within.type(member['inner']['assoc_const']['type'])} = {callee};"
    elif crate.home(impl["trait"]["id"])[-1] not in UNPROMISED_TRAITS:
        try:
            this, bound = speller.type(impl["for"]), speller.path(impl["trait"])
        except Unnameable:
            return
        parameters, bound = speller.parameters(impl["generics"]), with_lifetime(bound, "'static")
        checker = f"fn has{angled([*parameters, f'It: {bound}'])}() {{}}"
        others = [parameter.split(":")[0] for parameter in parameters if not parameter.startswith("'")]
        yield function(parameters, f"() {{ {checker} has::{angled([*others, this])}() }}")


def uses_of_trait(speller: Speller, name: str, item: Json) -> Iterator[str]:
    """Implements it, which takes every method to have its signature and no other to be required."""
    inner = item["inner"]["trait"]
    parameters = speller.parameters(inner["generics"])
    bound = name + angled([parameter["name"] for parameter in inner["generics"]["params"]])
    required = []
    for method in speller.crate.items(inner["items"]):
        described = method["inner"]["function"]
        own = angled(speller.parameters(described["generics"]))
        inputs = ", ".join(
            f"{'self' if n == 'self' else '_'}: {speller.type(ty)}" for n, ty in described["sig"]["inputs"]
        )
        result = speller.result(described["sig"]["output"])
        if described["has_body"]:
            raise NotImplementedError("a provided method")
        required.append(f"fn {method['name']}{own}({inputs}){result} {{ unreachable!() }}")
    impl = f"impl{angled(parameters)} {bound} for Own {{ {' '.join(required)} }}"
    yield f"const _: () = {{ struct Own; {impl} }};"
    for each in speller.crate.items(inner["implementations"]):
        yield from uses_of_impl(speller, each["inner"]["impl"])


def uses_of_item(speller: Speller, name: str, item: Json) -> Iterator[str]:
    kind, inner = variant(item["inner"])
    match kind:
        case "struct" | "enum":
            yield from uses_of_type(speller, name, item)
        case "trait":
            yield from uses_of_trait(speller, name, item)
        case "function":
            yield call(speller, name, item, [])
        case "constant":
            ty = re.sub(r"; \d+\]$", "]", speller.type(inner["type"]))
            yield f"const _: &{ty} = &{name};"
        case "type_alias":
            parameters = speller.parameters(inner["generics"])
            yield function(
                parameters, f"(it: {name}{angled(parameters)}) -> {speller.type(inner['type'])} {{ it }}"
            )
        case _:
            raise NotImplementedError(kind)


def program(folder: Path) -> Iterator[str]:
    crates = {file.stem: Crate(file) for file in folder.glob("sinter_*.json")}
    names: dict[Home, list[str]] = {}
    for name in (f"sinter_{name}" for name in PUBLIC_CRATES):
        for path, home in crates[name].exports(crates[name].item(crates[name].json["root"]), name):
            names.setdefault(home, []).append(path)
    for home, paths in names.items():
        paths.sort(key=lambda path: not path.startswith(f"{home[0]}::"))

    yield "// Written by scripts/record_api.py. It uses every public item of this release."
    for home, (name, *others) in sorted(names.items(), key=lambda entry: entry[1]):
        crate = crates[home[0]]
        items = crate.items(
            [int(n) for n, path in crate.json["paths"].items() if tuple(path["path"]) == home]
        )
        yield f"\nuse {name} as _;"
        for item in items:
            yield from uses_of_item(Speller(crate, names), name, item)
        is_type = any(variant(item["inner"])[0] in ("struct", "enum") for item in items)
        for other in others:
            yield (
                function([], f"(it: {other}) {{ let _: {name} = it; }}") if is_type else f"use {other} as _;"
            )


def document(source: Path) -> Path:
    """Gives the folder of rustdoc's JSON for a source tree."""
    with tempfile.TemporaryDirectory() as folder:
        # The format is unstable. Allowing that to rustdoc alone rebuilds no dependency.
        rustdoc = Path(folder, "rustdoc")
        rustdoc.write_text('#!/bin/sh\nRUSTC_BOOTSTRAP=1 exec rustdoc "$@" -Zunstable-options -w json\n')
        rustdoc.chmod(0o755)
        target = source.resolve() / "target"
        command = ["cargo", "doc", "--workspace", "--no-deps", "--lib", "--exclude", "sinter-capi"]
        environment = os.environ | {"RUSTDOC": str(rustdoc), "CARGO_TARGET_DIR": str(target)}
        subprocess.run(command, cwd=source, env=environment, check=True)
    return target / "doc"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="the root of the release's source")
    print("\n".join(program(document(parser.parse_args().source))))
