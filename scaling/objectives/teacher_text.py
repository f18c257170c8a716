"""Text that a teacher writes for its students, a block at a time and only as far as any of them reads."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, lru_cache

import jax
import numpy as np
from jaxtyping import Int

from scaling.data.order import shuffled
from scaling.data.store import TokenStore
from scaling.generate.samples import Request, Sampling
from scaling.objectives.backstage import Backstage, Table
from scaling.objectives.packed import Numbers, Windows, cut_windows
from scaling.train.state import TrainState

BLOCK_ROWS = 1024  # the same for every batch size, so that all students of a teacher share its blocks


class _Endless:
    """All that the sampler asks of a codec. With no ends, a row runs on into a new document."""

    ends = frozenset[int]()

    def decode_more(self, tokens: Sequence[int]) -> str:
        return ""


class TeacherText:
    """Row n begins as the corpus's own row n does, and the teacher writes the rest."""

    def __init__(
        self, store: TokenStore, backstage: Backstage, prompt_tokens: int, temperature: float
    ) -> None:
        self.store, self._backstage, self._prompt_tokens = store, backstage, prompt_tokens
        teacher, written = backstage.cast["teacher"], backstage.model.context + 1 - prompt_tokens
        self._teacher = replace(teacher, codec=_Endless(), read_weights=cache(teacher.read_weights))
        self._sampling = Sampling(temperature=temperature, max_tokens=written, seed=backstage.seed)
        self._block = lru_cache(backstage.rows // BLOCK_ROWS + 2)(self._block)  # those of one step
        self._ready = -1

    def make_ready(self, step: int, state: TrainState) -> None:
        """For the whole batch: hosts read their own rows, but must write the same blocks together."""
        rows = self._backstage.rows
        first, last = step * rows // BLOCK_ROWS, ((step + 1) * rows - 1) // BLOCK_ROWS
        if last != self._ready:
            jax.block_until_ready(state)  # simulated devices would deadlock between a step and the sampler
            for number in range(first, last + 1):
                self._block(number)
            self._ready = last

    def windows(self, examples: Numbers) -> Windows:
        tokens = np.stack([self._block(at // BLOCK_ROWS)[at % BLOCK_ROWS] for at in examples.tolist()])
        targets = tokens[:, 1:]
        return Windows(tokens, np.ones(targets.shape, bool), targets != self.store.manifest.end_of_text)

    def _block(self, number: int) -> Int[np.ndarray, "rows time+1"]:
        backstage, manifest = self._backstage, self.store.manifest
        text = manifest.corpus, manifest.tokenizer, self._prompt_tokens, BLOCK_ROWS, number
        key = "teacher text", self._teacher.identity, backstage.precision, self._sampling, text
        return backstage.kept(key, lambda: self._write(number))["tokens"]

    def _write(self, number: int) -> Table:
        backstage, store, context = self._backstage, self.store, self._backstage.model.context
        examples = number * BLOCK_ROWS + np.arange(BLOCK_ROWS)
        order = shuffled(examples, (len(store.train) - 1) // context, backstage.seed)
        real = cut_windows(store.train, order, context, store.manifest.end_of_text)
        prompts = real.tokens[:, : self._prompt_tokens].tolist()
        # Its number gives each row luck of its own, though many have the same prompt.
        requests = [Request(prompt, [at]) for prompt, at in zip(prompts, examples.tolist(), strict=True)]
        written = [sample.tokens for (sample,) in backstage.write(self._teacher, requests, self._sampling)]
        return {"tokens": np.hstack([prompts, written], dtype=np.int32)}
