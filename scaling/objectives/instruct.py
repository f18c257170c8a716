"""Instruction tuning: next-token prediction on replies. Their prompts are read, and not scored."""

from collections.abc import Iterator
from itertools import islice
from statistics import fmean
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, PyTree

from scaling.accounting.adapters import Reach
from scaling.accounting.flops import TRAINING_PASSES, causal_pairs, encoder_decoder_flops, forward_flops
from scaling.config import Count, CountOrZero
from scaling.data.examples.example import with_replies
from scaling.data.examples.overlap import overlap_scores
from scaling.data.examples.packing import Piece, as_arrays, blank_rows, packed
from scaling.data.examples.store import PARTS, ExampleStore
from scaling.errors import UserError
from scaling.model.blocks import BLOCKS
from scaling.model.config import ModelConfig
from scaling.model.head_loss import Hidden
from scaling.model.network import Network, Tokens
from scaling.objectives.backstage import Backstage, Table
from scaling.objectives.base import Loss
from scaling.objectives.laid_out import LaidOut, Prepared, Rows
from scaling.objectives.responders import Continuing, Translating
from scaling.train.state import TrainState

TOY_REPLIES = 4
CALLED = dict(zip(PARTS, ("training", "held-out", "unseen"), strict=True))


class Instruct(LaidOut):
    """For a decoder or an encoder-decoder, whichever the parent is."""

    name: str = "instruct"
    packing: bool = True
    reply_tokens: Count = 128  # the most that are written, and the row of an encoder-decoder's decoder
    replies: CountOrZero = 100  # held-out prompts that are answered greedily, and as many of unseen tasks

    @property
    def needs_bias(self) -> bool:
        return self.packing

    def adapt(self, model: ModelConfig) -> ModelConfig:
        if model.architecture == "encoder":
            raise UserError("An encoder writes no replies. `instruct` tunes a decoder or an encoder-decoder.")
        return model

    def compiled_part(self) -> Self:
        return self.replace(replies=0)

    def toy(self) -> Self:
        return self.replace(replies=min(self.replies, TOY_REPLIES))

    def layout_key(self, backstage: Backstage) -> object:
        return self.name, self._packs(backstage.model), self._room(backstage.model)

    def lay_out(self, store: ExampleStore, backstage: Backstage) -> Rows:
        room, tables, counts = self._room(backstage.model), {}, {}
        for part in PARTS:
            pieces = list(self._pieces(store, part, backstage))
            kept = [piece for piece in pieces if piece.tokens.size]
            if pieces and not kept:
                raise UserError(
                    f"No {CALLED[part]} example has any of its reply within the "
                    f"{backstage.model.context:,} tokens of model.context. Raise that, or set max_characters."
                )
            rows = packed(kept, room) if self._packs(backstage.model) else [[piece] for piece in kept]
            tables[part] = as_arrays(rows, room, "unseen" if part == "unseen" else "scored")
            own = {
                "examples": len(kept),
                "cut": sum(one.cut for one in kept),
                "dropped": len(pieces) - len(kept),
            }
            counts |= {f"{part}_{name}": count for name, count in own.items() if pieces}
        train, held_out, unseen = tables.values()
        if (taken := train.get("source_packing", train["packing"])).size:
            counts["filled"] = np.count_nonzero(taken) / taken.size
        return Rows(train, {name: np.vstack([held_out[name], unseen[name]]) for name in held_out}, counts)

    def prepare(self, store: ExampleStore, backstage: Backstage) -> Prepared:
        prepared = super().prepare(store, backstage)
        for part in PARTS:
            cut, dropped = (int(prepared.rows.counts.get(f"{part}_{key}", 0)) for key in ("cut", "dropped"))
            if cut or dropped:
                room = " and ".join(f"{length:,}" for length in self._room(backstage.model)[::-1] if length)
                backstage.note(
                    f"Of {store.manifest.examples[part]:,} {CALLED[part]} examples, {cut:,} are cut to fit "
                    f"rows of {room} tokens, and {dropped:,} are dropped, since no reply would be left."
                )
        return prepared

    def blank_batch(self, model: ModelConfig, rows: int) -> Table:
        return blank_rows(rows, self._room(model))

    def loss(self, network: Network, batch: Table, state: PyTree) -> Loss:
        own, source = {name: jnp.asarray(array) for name, array in batch.items()}, None
        if "source" in own:
            source = network.encode_packed(own["source"], own["source_packing"], own["packing"])
        hidden = network(
            own["tokens"], source=source, packing=own["packing"] if self._packs(network.config) else None
        )
        scored, unseen = own["scored"].astype(jnp.float32), own["unseen"]
        total, each = network.loss(hidden, own["targets"], scored)
        tokens = own["packing"].any(axis=1).sum() * network.config.context
        return Loss(
            total,
            scored.sum(),
            {"tokens": tokens, "unseen": jnp.stack([each.sum(where=unseen), unseen.sum()])},
        )

    def scores(self, loss: Loss, store: Prepared) -> dict[str, float]:
        nats, tokens = loss.metrics["unseen"].tolist()
        unseen = {"unseen_loss": nats / tokens} if tokens else {}
        return super().scores(loss, store) | unseen | {"scored_tokens": float(loss.weight)}

    def examine(self, data: Prepared, state: TrainState) -> dict[str, float]:
        responder, scores, flops = self._responder(data.backstage), {}, 0
        for prefix, examples in (("", data.store.held_out), ("unseen_", data.store.unseen)):
            posed = ((responder.prompt(one), one.replies[0]) for one in map(with_replies, examples))
            fitting = (pair for pair in posed if len(pair[0]) <= data.backstage.model.context)
            if not (chosen := list(islice(fitting, self.replies))):
                continue
            try:
                written = responder.write(state, [prompt for prompt, _ in chosen])
            except UserError as error:  # such as for an LSTM, whose loss still stands
                data.backstage.note(f"Replies are not scored. {error}")
                break
            own = overlap_scores([one.text for one in written], [reference for _, reference in chosen])
            own |= {"replies": len(written), "replies_ended": fmean(one.ended for one in written)}
            scores |= {prefix + name: value for name, value in own.items()}
            flops += sum(one.flops for one in written)
        return scores | {"flops": float(flops)}

    def represent(self, network: Any, tokens: Tokens, real: Bool[Array, "rows time"]) -> Hidden:
        return network.encode(tokens, real).states if self._room(network.config)[1] else network(tokens)

    def flops_per_example(self, model: ModelConfig) -> int:
        """Of a whole row. A plan cannot know which pairs of tokens packing will hide from each other."""
        target, source = self._room(model)
        if source:
            return TRAINING_PASSES * encoder_decoder_flops(model, source, target)
        return TRAINING_PASSES * forward_flops(model, target, causal_pairs(target))

    def reach(self, model: ModelConfig) -> Reach:
        target, source = self._room(model)
        return Reach(target, target, source)

    def _room(self, model: ModelConfig) -> tuple[int, int]:
        """For tokens in a row of the decoder, and of the encoder."""
        if model.architecture == "decoder":
            return model.context, 0
        return min(self.reply_tokens, model.context), model.context

    def _packs(self, model: ModelConfig) -> bool:
        """No mask would keep a recurrent state from carrying one example into the next."""
        return self.packing and not BLOCKS[model.block].recurrent

    def _responder(self, backstage: Backstage) -> Continuing | Translating:
        target, source = self._room(backstage.model)
        return Translating(backstage, target) if source else Continuing(backstage, self.reply_tokens)

    def _pieces(self, store: ExampleStore, part: str, backstage: Backstage) -> Iterator[Piece]:
        """Only the last reply of a held-out conversation is scored: others may share its earlier turns."""
        responder = self._responder(backstage)
        for example in map(with_replies, getattr(store, part)):
            try:
                yield responder.piece(example, earlier_turns=part == "train")
            except UserError as error:
                raise UserError(f"{example.place}: {error}") from error
