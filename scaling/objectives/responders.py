"""The two ways in which a network answers a prompt: it continues it, or its encoder reads it."""

import json
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from scaling.accounting.flops import encoder_decoder_flops, reading_flops, writing_flops
from scaling.data.examples.encoding import encode_example
from scaling.data.examples.example import Example, plain_text
from scaling.data.examples.packing import Piece, answered, continued
from scaling.data.tokenizers import parse_tokenizer
from scaling.generate.from_source import Sources, write_greedily
from scaling.generate.samples import Request, Sampling
from scaling.objectives.backstage import Backstage
from scaling.train.state import TrainState


class Written(NamedTuple):
    text: str
    ended: bool
    flops: int


class Continuing:
    def __init__(self, backstage: Backstage, longest_reply: int) -> None:
        self._backstage, self._model, self._longest = backstage, backstage.model, longest_reply

    def piece(self, example: Example, earlier_turns: bool = False) -> Piece:
        marked = encode_example(self._backstage.codec, example.prompt, example.replies[0], earlier_turns)
        return continued(marked, self._model.context)

    def prompt(self, example: Example) -> list[int]:
        return self._backstage.codec.encode_prompt(example.prompt)

    def write(self, state: TrainState, prompts: Sequence[list[int]]) -> list[Written]:
        greedy, model = Sampling(temperature=0, max_tokens=self._longest), self._model
        drawn = self._backstage.write(state, [Request(prompt, [0]) for prompt in prompts], greedy)
        return [
            Written(
                sample.text,
                sample.ending == "end",
                reading_flops(model, given) + writing_flops(model, len(sample.tokens), given),
            )
            for given, (sample,) in zip((len(prompt) - 1 for prompt in prompts), drawn, strict=True)
        ]


class Translating:
    """Source and target are each a text of their own, with no chat template, as T5's are."""

    def __init__(self, backstage: Backstage, longest_reply: int) -> None:
        self._backstage, self._room = backstage, (longest_reply, backstage.model.context)
        self._tokenizer, self._end = parse_tokenizer(backstage.codec.vocabulary), backstage.codec.end
        settings = json.loads(backstage.codec.files().get("config.json", "{}"))
        self._start = settings.get("decoder_start_token_id", self._end)

    def piece(self, example: Example, earlier_turns: bool = False) -> Piece:
        source, target = map(self._tokenizer.encode, (plain_text(example.prompt), example.replies[0]))
        return answered(source, target, self._start, self._end, self._room)

    def prompt(self, example: Example) -> list[int]:
        return self.piece(example).source.tolist()

    def write(self, state: TrainState, prompts: Sequence[list[int]]) -> list[Written]:
        longest, context = self._room
        real = np.arange(context) < np.array([[len(prompt)] for prompt in prompts])
        tokens = np.zeros(real.shape, np.int32)
        tokens[real] = np.concatenate(prompts)
        start, end = (
            np.full((len(real), longest), self._start, np.int32),
            np.full(len(real), self._end, np.int32),
        )
        rows = self._backstage.map(write_greedily, state, Sources(tokens, real, start, end))
        return [
            self._written(row[row != self._end], len(one)) for row, one in zip(rows, prompts, strict=True)
        ]

    def _written(self, tokens: np.ndarray, source: int) -> Written:
        ended = len(tokens) < self._room[0]
        text = self._tokenizer.decode(tokens[tokens < self._tokenizer.vocab_size])  # a sentinel has no text
        return Written(text, ended, encoder_decoder_flops(self._backstage.model, source, len(tokens) + ended))
