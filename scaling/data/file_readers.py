"""The documents of one text, JSONL or Parquet file."""

import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from fsspec.compression import compr
from fsspec.utils import infer_compression
from more_itertools import constrained_batches, peekable

from scaling.errors import UserError

PASSAGE_CHARACTERS = 32_768
LONGEST_RECORD = 100_000_000  # characters: the longest of books has a tenth of that
# C4 and Dolma call theirs .json.gz, and Beam and `split` add a number after the suffix.
JSONL_NAME = re.compile(r"\.(jsonl?|ndjson|jl)([-.]\d[-\w]*)?(\.(gz|bz2|xz|zst))?$", re.IGNORECASE)


def read_file(path: Path, text_field: str) -> Iterator[str]:
    suffix = (path.with_suffix("") if infer_compression(path.name) else path).suffix.lower()
    if suffix in (".parquet", ".pq"):
        return _read_parquet(path, text_field)
    if suffix in (".csv", ".tsv"):
        raise UserError(f"{path} is a table. Convert it to JSONL or Parquet, or leave it out with a glob.")
    if JSONL_NAME.search(path.name):
        return _read_jsonl(path, text_field)
    return _read_passages(path, text_field)


def _read_lines(path: Path, longest: int) -> Iterator[str]:
    """Bytes that are not UTF-8 come through as surrogates, so that `as_text` can name their line."""
    try:
        with path.open("rb") as raw:
            unpack = compr[infer_compression(path.name)]  # pyright: ignore[reportArgumentType]
            text = io.TextIOWrapper(unpack(raw, mode="rb"), encoding="utf-8-sig", errors="surrogateescape")
            yield from iter(lambda: text.readline(longest), "")
    except Exception as error:  # each decompressor has an error of its own
        raise UserError(f"Cannot read {path}: {error}") from error


def _read_passages(path: Path, text_field: str) -> Iterator[str]:
    """A long file is cut at line ends, so that it streams and some of it can be held out."""
    lines = peekable(_read_lines(path, longest=PASSAGE_CHARACTERS))
    if lines.peek("").startswith('{"') and f'"{text_field}"' in lines.peek():
        raise UserError(f"{path} looks like JSONL, and would be read as plain text. Put .jsonl in its name.")
    for passage in constrained_batches(lines, PASSAGE_CHARACTERS):
        yield as_text("".join(passage), str(path))


def read_records(path: Path, typical_field: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """The objects of a JSONL file, each with the number of its line."""
    for number, line in enumerate(_read_lines(path, LONGEST_RECORD + 1), start=1):
        place = f"{path}, line {number}"
        if len(line) > LONGEST_RECORD:
            raise UserError(f"{place} is over {LONGEST_RECORD:,} characters. Give each record its own line.")
        if line.isspace():
            continue
        try:
            record = json.loads(as_text(line, place))
        except RecursionError as error:
            raise UserError(f"{place} is nested deeper than Python's JSON parser goes.") from error
        except ValueError as error:
            reason = getattr(error, "msg", error)
            raise UserError(f"{place} is not JSON ({reason}). Each line must hold one object.") from error
        if not isinstance(record, dict):
            raise UserError(f'{place} is not an object such as {{"{typical_field}": "..."}}.')
        yield number, record


def _read_jsonl(path: Path, text_field: str) -> Iterator[str]:
    for number, record in read_records(path, text_field):
        place = f"{path}, line {number}"
        require_field(text_field, list(record), place)
        yield as_text(record[text_field], place)


def _read_parquet(path: Path, text_field: str) -> Iterator[str]:
    for number, value in enumerate(read_column(path, text_field), start=1):
        yield as_text(value, f"{path}, row {number}")


def read_column(path: Path, name: str) -> Iterator[Any]:
    try:
        with pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            require_field(name, file.schema_arrow.names, str(path))
            for batch in file.iter_batches(batch_size=256, columns=[name]):
                yield from batch.column(0).to_pylist()
    except (pa.ArrowException, OSError) as error:
        raise UserError(f"Cannot read {path}: {error}") from error


def require_field(name: str, present: list[str], place: str) -> None:
    if name not in present:
        raise UserError(f"{place} has no field '{name}'. Set corpus.text_field to one of {present}.")


def as_text(value: Any, place: str) -> str:
    if not isinstance(value, str | bytes | None):
        raise UserError(f"{place}: the text field holds a value of type {type(value).__name__}, not text.")
    try:
        return (value.encode() if isinstance(value, str) else value or b"").decode()
    except UnicodeError as error:  # or half a surrogate pair, which JSON can spell and no encoding can hold
        raise UserError(
            f"{place} is not UTF-8 text. Repair it, or leave the file out with a glob."
        ) from error
