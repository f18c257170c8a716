"""A trained decoder with its tokenizer, whether a sweep made it or someone else."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypedDict

import numpy as np
from jaxtyping import Float

from scaling.model.config import ModelConfig

type Arrays = dict[str, Float[np.ndarray, "..."]]


class Message(TypedDict):
    role: str
    content: str


type Prompt = str | Sequence[Message]
"""Text to continue, or a conversation to answer."""


class TextCodec(Protocol):
    @property
    def ends(self) -> frozenset[int]:
        """The tokens with which the model ends its text."""
        ...

    @property
    def has_chat_template(self) -> bool: ...

    def encode_prompt(self, prompt: Prompt) -> list[int]:
        """With whatever the model saw at the start of a text, or of its turn."""
        ...

    def encode_more(self, text: str) -> list[int]:
        """Text that follows other text: no token or space is put before it."""
        ...

    def decode_more(self, tokens: Sequence[int]) -> str:
        """Tokens that follow other text: a space at their start is kept."""
        ...


@dataclass(frozen=True, eq=False)
class LanguageModel:
    name: str  # for people; distinct among the models of one study
    identity: str  # a digest that changes when the weights or the tokenizer do
    config: ModelConfig
    codec: TextCodec
    read_weights: Callable[
        [], Arrays
    ]  # keyed like "blocks/ffn/up/kernel"; a study's would not all fit at once
    training: dict[str, Any] = field(default_factory=dict)  # run, variant, seed, train_tokens, train_flops
    task: dict[str, Any] | None = None  # the settings of the generated task that it was trained on
