"""Weights rounded to a few bits, in groups that each have their own range. docs/quantization.md has more."""

from typing import Annotated

from pydantic import Field

from scaling.config import Config, Count
from scaling.model.language_model import Arrays


class Quantize(Config):
    bits: Annotated[int, Field(ge=2, le=16, strict=True)]
    group: Count = 64

    def pack(self, weights: Arrays) -> bytes:
        """The contents of a safetensors file."""
        raise NotImplementedError

    def columns(self) -> dict[str, object]:
        return {"bits": self.bits, "group": self.group}


def unpack(packed: bytes) -> Arrays:
    raise NotImplementedError
