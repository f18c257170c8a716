"""A SentencePiece tokenizer that loses no text."""

import io
import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import zip_longest
from typing import Any

import numpy as np
import sentencepiece as spm
from etils import epath
from jaxtyping import Int
from sentencepiece import sentencepiece_model_pb2 as model_pb2

from scaling.config import digest
from scaling.errors import UserError

SPACE_MARK = "\u2581"  # SentencePiece's own spelling of a space
RESERVED_PIECES = 256 + 2  # the bytes, <unk> and </s>
LONGEST_SENTENCE = 16_384  # BPE training aborts on a word of more than 65,535 characters


class Tokenizer:
    def __init__(self, model: bytes) -> None:
        self.model = model
        self._processor = spm.SentencePieceProcessor(model_proto=model)
        # A supplied model may put a space before each text, which would be wrong in the middle of one.
        unprefixed = self._parsed()
        unprefixed.normalizer_spec.add_dummy_prefix = False
        self._mid_text = spm.SentencePieceProcessor(model_proto=unprefixed.SerializeToString())
        byte_pieces = [f"<0x{byte:02X}>" for byte in SPACE_MARK.encode()]
        self._space_mark_bytes = np.array(self._processor.PieceToId(byte_pieces))
        self.vocab_size: int = self._processor.vocab_size()
        self.end_of_text: int = self._processor.eos_id()

    @classmethod
    def load(cls, path: epath.PathLike) -> "Tokenizer":
        try:
            tokenizer = cls(epath.Path(path).read_bytes())
        except (OSError, RuntimeError, ValueError) as error:
            raise UserError(f"Cannot load {path} as a SentencePiece model: {error}") from error
        if tokenizer.end_of_text < 0:
            raise UserError(f"The tokenizer {path} has no end-of-text piece to put between documents.")
        return tokenizer

    def digest(self) -> str:
        """Names what decides the tokens. The model's bytes would not do: they record how it was trained."""
        model = self._parsed()
        pieces = [(piece.piece, piece.score, piece.type) for piece in model.pieces]
        return digest(pieces, model.trainer_spec.model_type, model.normalizer_spec.SerializeToString().hex())

    def _parsed(self) -> Any:
        return model_pb2.ModelProto.FromString(self.model)  # pyright: ignore[reportAttributeAccessIssue]

    def encode(self, text: str) -> Int[np.ndarray, " tokens"]:
        # A literal space mark would come back as a space, so it is spelled in bytes.
        first, *rest = text.split(SPACE_MARK)
        parts = [self._processor.EncodeAsNumpy(first)]
        for part in rest:
            parts += [self._space_mark_bytes, self._mid_text.EncodeAsNumpy(part)]
        return np.concatenate(parts)

    def decode(self, tokens: Int[np.ndarray, " tokens"]) -> str:
        return self._processor.Decode(tokens.tolist())

    def require_lossless(self, documents: Iterable[str]) -> None:
        for text in documents:
            if (back := self.decode(self.encode(text))) != text:
                at = next(i for i, (ours, theirs) in enumerate(zip_longest(text, back)) if ours != theirs)
                near = slice(max(0, at - 10), at + 10)
                raise UserError(
                    f"The tokenizer loses text: {text[near]!r} comes back as {back[near]!r}. Bits per byte "
                    "would be wrong. Supply a lossless one, or remove tokenizer.path to train one."
                )


def train_tokenizer(documents: Sequence[str], vocab_size: int) -> Tokenizer:
    model = io.BytesIO()
    spm.SentencePieceTrainer.Train(
        sentence_iterator=iter(_sentences(documents, alphabet_size=(vocab_size - RESERVED_PIECES) * 3 // 4)),
        model_writer=model,
        model_type="bpe",
        vocab_size=vocab_size,
        hard_vocab_limit=False,  # so that a shortfall can be explained below
        split_digits=True,
        bos_id=-1,
        eos_id=1,
        num_threads=os.cpu_count(),
        minloglevel=2,
        # The default of each of these loses text.
        byte_fallback=True,
        normalization_rule_name="identity",
        add_dummy_prefix=False,
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        max_sentence_length=4 * LONGEST_SENTENCE,
    )
    tokenizer = Tokenizer(model.getvalue())
    if tokenizer.vocab_size < vocab_size:
        raise UserError(
            f"The corpus is too small for a vocabulary of {vocab_size:,}: its text yields only "
            f"{tokenizer.vocab_size:,} pieces. Add text, or lower tokenizer.vocab_size."
        )
    return tokenizer


def symbol_tokenizer(symbols: Sequence[str]) -> Tokenizer:
    """Takes the longest symbol at each place. It has no bytes, which would be most of a tiny model's head."""
    model = model_pb2.ModelProto()  # pyright: ignore[reportAttributeAccessIssue]
    model.trainer_spec.model_type = model.trainer_spec.BPE
    model.normalizer_spec.add_dummy_prefix = model.normalizer_spec.remove_extra_whitespaces = False
    model.pieces.add(piece="<unk>", type="UNKNOWN")
    model.pieces.add(piece="</s>", type="CONTROL")
    for symbol in symbols:
        model.pieces.add(piece=symbol.replace(" ", SPACE_MARK), type="USER_DEFINED")
    return Tokenizer(model.SerializeToString())


def _sentences(documents: Sequence[str], alphabet_size: int) -> list[str]:
    """The text in short stretches of its commonest characters.

    SentencePiece fails if the alphabet outgrows the vocabulary. Characters left out are spelled in bytes.
    """
    counts: Counter[str] = Counter()
    for text in documents:
        counts.update(text)
    alphabet = re.escape("".join(character for character, _ in counts.most_common(alphabet_size)))
    stretch = re.compile(f"[{alphabet}]{{1,{LONGEST_SENTENCE}}}")
    return [sentence for text in documents for sentence in stretch.findall(text)]
