"""Reads the user's calibration text, and cuts it into samples that fit the model's context."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

FIELDS = ("text", "inputs_pretokenized", "messages", "conversations", "content", "value")
SAMPLE_TOKENS = 1024
MAX_TOKENS = 131072  # msmodelslim holds every sample's activations at once
WHITESPACE = re.compile(r"\s*")


def read_texts(file: Path) -> list[str]:
    """One text for each JSON record, or one for the whole of a plain file."""
    if not file.exists() or file.is_dir():
        raise ValueError(f"Calibration file {file} is not a file: give JSON Lines, JSON or plain text")
    data = file.read_bytes()
    try:
        content = re.sub(r"\r\n?", "\n", data.decode(json.detect_encoding(data)))
    except UnicodeDecodeError as error:
        raise ValueError(f"{file} is not Unicode text: save it as JSON or plain text, in UTF-8") from error
    if file.suffix.lower() in (".json", ".jsonl", ".ndjson") or re.match(r'\s*(\[\s*[{"]|\{\s*")', content):
        texts = ["\n".join(strings(record)) for record in records(content, file)]
    else:
        texts = ["\n".join(line.rstrip() for line in content.split("\n") if line.strip())]
    if not (texts := [text for text in texts if text.strip()]):
        raise ValueError(f'{file} holds no text: give plain text, strings, or records with a "text" field')
    return texts


def records(content: str, file: Path) -> Iterator[Any]:
    """The records of a JSON or JSON Lines file. Each element of a top-level array is one record."""
    decoder, content, position = json.JSONDecoder(), content.rstrip(), 0
    while position < len(content):
        try:
            start = WHITESPACE.match(content, position).end()  # type: ignore[union-attr]
            value, position = decoder.raw_decode(content, start)
        except json.JSONDecodeError as error:
            raise ValueError(
                f"{file}, line {error.lineno}, column {error.colno}, is not valid JSON ({error.msg}): "
                "correct it, or give plain text in a .txt file"
            ) from error
        yield from value if isinstance(value, list) else [value]


def strings(value: Any) -> Iterator[str]:
    """A record's usual text field if it has one, or else all its strings."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        yield from strings(next((value[key] for key in FIELDS if key in value), list(value.values())))
    elif isinstance(value, list):
        for item in value:
            yield from strings(item)


def cut_samples(texts: list[str], tokenizer: Any, positions: int) -> tuple[list[str], int]:
    """The samples and their token count. Long texts are split, and a large set is subsampled evenly."""
    width = min(SAMPLE_TOKENS, positions // 2)  # tokenized on its own, a piece may be longer
    pieces = []
    for text in texts:
        starts = [start for start, _ in tokenizer.encode(text, add_special_tokens=False).offsets]
        cuts = [0, *starts[width::width], len(text)]
        for number, first in enumerate(range(0, len(starts), width)):
            pieces.append((text[cuts[number] : cuts[number + 1]], min(width, len(starts) - first)))
    pieces = [(text, count) for text, count in pieces if count > 1]  # MTP's calibration drops a token
    if not pieces:
        raise ValueError("The calibration text is too short: give a few thousand tokens")
    pieces = pieces[:: -(-sum(count for _, count in pieces) // MAX_TOKENS)]
    return [text for text, _ in pieces], sum(count for _, count in pieces)
