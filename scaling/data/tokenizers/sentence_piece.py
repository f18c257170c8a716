"""A tokenizer in the format of SentencePiece."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import sentencepiece as spm
from sentencepiece import sentencepiece_model_pb2

from scaling.config import digest
from scaling.data.tokenizers.base import Tokenizer, Tokens

ModelProto: Any = sentencepiece_model_pb2.ModelProto  # pyright: ignore[reportAttributeAccessIssue]
SPACE_MARK = "\u2581"  # SentencePiece's own spelling of a space


class SentencePiece(Tokenizer):
    def __init__(self, model: bytes) -> None:
        self.model = model
        self._processor = spm.SentencePieceProcessor(model_proto=model)
        # A supplied model may put a space before each text, which would be wrong in the middle of one.
        unprefixed = ModelProto.FromString(model)
        unprefixed.normalizer_spec.add_dummy_prefix = False
        self._unprefixed = spm.SentencePieceProcessor(model_proto=unprefixed.SerializeToString())
        byte_pieces = [f"<0x{byte:02X}>" for byte in SPACE_MARK.encode()]
        self._space_mark_bytes = np.array(self._processor.PieceToId(byte_pieces))
        self.vocab_size = self._processor.vocab_size()
        self.end_of_text, self.unknown = self._processor.eos_id(), self._processor.unk_id()

    def encode(self, text: str) -> Tokens:
        # A literal space mark would come back as a space, so it is spelled in bytes.
        first, *rest = text.split(SPACE_MARK)
        parts = [self._processor.EncodeAsNumpy(first)]
        for part in rest:
            parts += [self._space_mark_bytes, self._unprefixed.EncodeAsNumpy(part)]
        return np.concatenate(parts)

    def decode(self, tokens: Tokens) -> str:
        return self._processor.Decode(tokens.tolist())

    def digest(self) -> str:
        """The model's bytes would not do: they record how it was trained."""
        model = ModelProto.FromString(self.model)
        pieces = [(piece.piece, piece.score, piece.type) for piece in model.pieces]
        return digest(pieces, model.trainer_spec.model_type, model.normalizer_spec.SerializeToString().hex())

    def mid_text(self) -> Tokenizer:
        model = ModelProto.FromString(self.model)
        model.normalizer_spec.add_dummy_prefix = model.normalizer_spec.remove_extra_whitespaces = False
        return SentencePiece(model.SerializeToString())


def symbol_tokenizer(symbols: Sequence[str]) -> SentencePiece:
    """Takes the longest symbol at each place. It has no bytes, which would be most of a tiny model's head."""
    model = ModelProto()
    model.trainer_spec.model_type = model.trainer_spec.BPE
    model.normalizer_spec.add_dummy_prefix = model.normalizer_spec.remove_extra_whitespaces = False
    model.pieces.add(piece="<unk>", type="UNKNOWN")
    model.pieces.add(piece="</s>", type="CONTROL")
    for symbol in symbols:
        model.pieces.add(piece=symbol.replace(" ", SPACE_MARK), type="USER_DEFINED")
    return SentencePiece(model.SerializeToString())
