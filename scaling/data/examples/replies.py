"""Replies that are compared with one another, as rows of tokens."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from scaling.data.examples.encoding import Marked, encode_example
from scaling.model.language_model import Prompt, TextCodec

REPLY_SHARE = 4  # a long prompt yields a quarter of the context to its replies


class Reply(NamedTuple):
    text: str
    ended: bool = True  # one that a token limit cut off gets no closing token


class Fitted(NamedTuple):
    replies: list[Marked]
    cut: bool


class Rating(NamedTuple):
    """What a model makes of a reply."""

    score: float
    flops: int
    cut: bool


def fit_replies(codec: TextCodec, prompt: Prompt, replies: Sequence[Reply], context: int) -> Fitted:
    """A reply loses its end. A prompt that leaves little room loses its start, alike for all its replies."""
    whole = [encode_example(codec, prompt, reply.text, earlier_turns=False) for reply in replies]
    starts = [one.scored.index(True) for one in whole]
    ends = [
        start + sum(one.scored) - (not reply.ended)
        for start, one, reply in zip(starts, whole, replies, strict=True)
    ]
    excess = max(ends) - (context + 1)  # the last token is predicted, and never read
    skipped = max(0, min(excess, min(starts) - (context - context // REPLY_SHARE)))
    kept = [slice(skipped, min(end, skipped + context + 1)) for end in ends]
    marked = [Marked(one.tokens[own], one.scored[own]) for one, own in zip(whole, kept, strict=True)]
    return Fitted(marked, excess > 0)


def as_rows(texts: Sequence[Marked], context: int) -> dict[str, np.ndarray]:
    """`scored` marks the places that predict a token of the reply."""
    tokens, scored = np.zeros((len(texts), context + 1), np.int32), np.zeros((len(texts), context), bool)
    for row, text in enumerate(texts):
        tokens[row, : len(text.tokens)], scored[row, : len(text.tokens) - 1] = text.tokens, text.scored[1:]
    return {"tokens": tokens, "scored": scored}
