"""The examples of a JSONL file, a folder or a glob."""

from collections.abc import Iterator
from os.path import expanduser
from pathlib import Path

from scaling.data.examples.example import Example, plain_text
from scaling.data.examples.forms import Malformed, as_example
from scaling.data.file_readers import JSONL_NAME, read_records
from scaling.data.sources import matching_files
from scaling.errors import UserError

MOST_BYTES = 10**9  # examples are held in memory


def example_files(source: str) -> list[Path]:
    """A folder may hold other files too, such as a README."""
    paths = matching_files(source := expanduser(source), "source of examples")
    if Path(source).is_dir() and not (paths := [path for path in paths if JSONL_NAME.search(path.name)]):
        raise UserError(f"The folder {source} holds no JSONL file.")
    return paths


def read_examples(source: str, task_field: str) -> list[Example]:
    paths, examples, characters = example_files(source), [], 0
    _require_room(source, sum(path.stat().st_size for path in paths))
    for example in _examples(paths, task_field):
        characters += len(plain_text(example.prompt)) + sum(map(len, example.replies))
        _require_room(source, characters)  # a compressed file shows its size only as it is read
        examples.append(example)
    if not examples:
        raise UserError(f"{source} holds no examples.")
    return examples


def _examples(paths: list[Path], task_field: str) -> Iterator[Example]:
    for path in paths:
        for number, record in read_records(path, "prompt"):
            place = f"{path}, line {number}"
            try:
                yield as_example(record, task_field)._replace(place=place)
            except Malformed as error:
                raise UserError(f"{place} {str(error).removesuffix('.')}.") from error


def _require_room(source: str, size: int) -> None:
    if size > MOST_BYTES:
        raise UserError(
            f"{source} holds more than {MOST_BYTES / 1e9:g} GB, the limit for examples, which are kept "
            "in memory. Give a sample of it."
        )
