"""Examples as rows of tokens, several to a row."""

from collections import deque
from collections.abc import Sequence
from operator import le, sub
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool

from scaling.data.examples.encoding import Marked
from scaling.data.tokenizers.base import Tokens

OPEN_ROWS = 32  # with more, rows are hardly fuller


class Piece(NamedTuple):
    """What one example puts in a row."""

    tokens: Tokens  # all but the last are read, and all but the first are predicted
    scored: Bool[np.ndarray, " tokens"]
    source: Tokens  # for an encoder
    cut: bool


def continued(example: Marked, context: int) -> Piece:
    """For a decoder. An example that is too long keeps its start, which may leave nothing to score."""
    tokens, scored = example
    length = max((at + 1 for at, counts in enumerate(scored[: context + 1]) if counts), default=0)
    kept = np.array(tokens[:length], np.int32)
    return Piece(kept, np.array(scored[:length], bool), source=kept[:0], cut=any(scored[length:]))


def answered(source: Tokens, target: Tokens, start: int, end: int, room: tuple[int, int]) -> Piece:
    """For an encoder-decoder. A source that is cut still ends, and a target that is cut does not."""
    tokens, given = np.r_[start, target, end][: room[0] + 1], np.r_[source[: room[1] - 1], end]
    cut = len(target) >= room[0] or len(source) >= room[1]
    return Piece(tokens, np.arange(len(tokens)) > 0, given, cut)


def packed(pieces: Sequence[Piece], room: tuple[int, int]) -> list[list[Piece]]:
    """Each goes into the first of the latest rows that has room for its tokens and for its source.

    Sorting by length would waste less, but would fill a row with examples of one kind.
    """
    rows, spare = [], deque(maxlen=OPEN_ROWS)
    for piece in pieces:
        needs = len(piece.tokens) - 1, len(piece.source)
        found = next((one for one in spare if all(map(le, needs, one[1]))), None)
        if found is None:
            spare.append(found := ([], list(room)))
            rows.append(found[0])
        row, left = found
        row.append(piece)
        left[:] = map(sub, left, needs)
    return rows


def blank_rows(count: int, room: tuple[int, int]) -> dict[str, np.ndarray]:
    """A packing numbers the examples of a row from 1."""
    own = dict.fromkeys(["tokens", "targets", "packing"], np.int32) | dict.fromkeys(
        ["scored", "unseen"], bool
    )
    sources = {name: np.zeros((count, room[1]), np.int32) for name in ("source", "source_packing") if room[1]}
    return {name: np.zeros((count, room[0]), dtype) for name, dtype in own.items()} | sources


def as_arrays(rows: Sequence[Sequence[Piece]], room: tuple[int, int], mark: str) -> dict[str, np.ndarray]:
    """The array `mark`, "scored" or "unseen", shows the targets that count."""
    table = blank_rows(len(rows), room)
    for number, row in enumerate(rows):
        read, given = slice(0, 0), slice(0, 0)
        for place, (tokens, scored, source, _) in enumerate(row, start=1):
            read = slice(read.stop, read.stop + len(tokens) - 1)
            table["tokens"][number, read], table["targets"][number, read] = tokens[:-1], tokens[1:]
            table[mark][number, read], table["packing"][number, read] = scored[1:], place
            if room[1]:
                given = slice(given.stop, given.stop + len(source))
                table["source"][number, given], table["source_packing"][number, given] = source, place
    return table
