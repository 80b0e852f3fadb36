"""Compares a vLLM's interfaces with contract.json, which records them in each tested release."""

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from tools.vllm_upstream.interfaces import ABSTRACT, NONE_BY_DEFAULT, Interfaces
from tools.vllm_upstream.source import Source
from tools.vllm_upstream.uses import Uses

RECORD = Path(__file__).with_name("contract.json")
MOST_LINES = 4


class Finding(NamedTuple):
    name: str
    change: str
    breaks: bool
    lines: list[str]  # ours that use it

    def __str__(self) -> str:
        more = f" and {len(self.lines) - MOST_LINES} more" * (len(self.lines) > MOST_LINES)
        used = f". Used at {', '.join(self.lines[:MOST_LINES])}{more}" * bool(self.lines)
        return f"`{self.name}` {self.change}{used}"


class Record(NamedTuple):
    releases: dict[str, dict[str, str]]  # for each version, oldest first: name -> description
    files: list[str]

    @classmethod
    def read(cls, path: Path = RECORD) -> "Record":
        stored = json.loads(path.read_text())
        releases: dict[str, dict[str, str]] = {version: {} for version in stored["releases"]}
        for name, entry in stored["interfaces"].items():
            for version, text in (
                dict.fromkeys(releases, entry) if isinstance(entry, str) else entry
            ).items():
                releases[version][name] = text
        return cls(releases, stored["files"])

    @classmethod
    def of(cls, roots: dict[str, Path]) -> "Record":
        found = {version: Interfaces(Source(root)) for version, root in roots.items()}
        files = sorted({file for interfaces in found.values() for file in interfaces.files})
        return cls({version: interfaces.described for version, interfaces in found.items()}, files)

    def variants(self, name: str) -> dict[str, str | None]:
        return {version: described.get(name) for version, described in self.releases.items()}

    @property
    def names(self) -> set[str]:
        return set().union(*self.releases.values())

    def write(self, path: Path = RECORD) -> None:
        """What all releases share is written once."""
        entries: dict[str, object] = {}
        for name in sorted(self.names):
            variants = self.variants(name)
            texts = set(variants.values())
            entries[name] = texts.pop() if len(texts) == 1 else {v: t for v, t in variants.items() if t}
        stored = {"releases": list(self.releases), "interfaces": entries, "files": self.files}
        path.write_text(json.dumps(stored, indent=1) + "\n")


def split(text: str) -> tuple[dict[str, str], str]:
    """A signature's parameters by name, and its return type."""
    head, _, returns = text.partition("(")[2].partition(") -> ")
    parts, depth = [""], 0
    for character in head if returns else head.removesuffix(")"):
        depth += (character in "[(") - (character in "])")
        if character == "," and not depth:
            parts.append("")
        else:
            parts[-1] += character
    return {re.match(r"[*/\w]*", part.strip())[0]: part.strip() for part in parts if part}, returns


def essence(name: str, text: str, uses: Uses) -> object:
    """The part of a description that our code depends on. Of a field, that is whether it starts as None."""
    if text.startswith("field"):
        return "field", text.endswith(NONE_BY_DEFAULT)
    parameters, returns = split(text)
    short = name.rpartition(".")[2]
    passed = len(parameters) if short in uses.definitions else uses.positional[short]
    by_place, others = list(parameters)[:passed], list(parameters)[passed:]
    required = {other for other in others if not (parameters[other].endswith("=...") or other[0] in "*/")}
    return by_place, required, {other for other in others if other in uses.strings}, returns


def difference(before: str, now: str) -> str:
    """Signatures are long, so of them only what differs."""
    (old, returned), (new, returns) = split(before), split(now)
    changes = [
        *(f"lost `{part}`" for name, part in old.items() if name not in new),
        *(f"gained `{part}`" for name, part in new.items() if name not in old),
        *(f"takes `{new[name]}` for `{old[name]}`" for name in old if new.get(name, old[name]) != old[name]),
        *([f"returns `{returns or '?'}`, not `{returned or '?'}`"] if returns != returned else []),
    ]
    if not changes or before.startswith("field") or now.startswith("field"):
        return f"was `{before}` and is `{now}`"
    return ", ".join(changes)


def compare(interfaces: Interfaces, record: Record) -> Iterator[Finding]:
    """Differences from the most similar tested release. One that another release shares breaks nothing."""
    now, uses = interfaces.described, interfaces.uses
    nearest = min(reversed(record.releases.values()), key=lambda then: len(now.items() ^ then.items()))
    for name in sorted({*now, *nearest, *uses.symbols}):
        text, before = now.get(name), nearest.get(name)
        lines, variants = uses.lines(name), record.variants(name)
        if name not in record.names and text is None:
            yield Finding(name, "does not exist", True, lines)
        elif text is None and interfaces.has_moved(name):
            continue
        elif text is None and before is not None and (lines or is_hook(name)):
            yield Finding(name, "is gone", bool(lines) and all(variants.values()), lines)
        elif text is not None and before is None:
            yield Finding(name, f"is new: `{text}`", text.startswith(ABSTRACT) and not lines, lines)
        elif text is not None and text != before:
            known = [essence(name, variant, uses) for variant in variants.values() if variant]
            breaks = essence(name, text, uses) not in known if lines else text.startswith(ABSTRACT)
            yield Finding(name, difference(before, text), breaks, lines)


def is_hook(name: str) -> bool:
    return name.startswith(("Platform.", "WorkerBase."))


def findings(root: Path) -> list[Finding]:
    return list(compare(Interfaces(Source(root)), Record.read()))


def bullets(items: Iterable[object]) -> str:
    return "".join(f"- {item}\n" for item in items)
