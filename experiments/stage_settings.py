"""What an entry of `stages` may say besides the keys of a size. docs/stages.md describes every key."""

import os
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from scaling.config import Config, Several

ROLES = ("teacher", "reward", "judge", "writer")

TUNING_DEFAULTS = {
    "optimizer": {"name": "adamw", "weight_decay": 0.0, "embedding_factor": 1.0},
    "most_rows": 16,
    "most_context": 2048,
    "warmup_steps": 10,
}
"""Of a stage that starts from its parent's weights. A study folder freezes them."""


def _as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


class Selection(Config):
    """Models to build on."""

    # Variants or earlier stages, folders, or names on the Hugging Face hub. By default the study's grid.
    of: Several[Annotated[str, BeforeValidator(_as_text), Field(min_length=1)]] = ()
    runs: Literal["all", "longest", "largest"] = "all"  # the longest budget of each trunk, or of the largest
