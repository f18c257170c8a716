"""What a model is trained to do. A new objective is one file here and one entry in the table."""

from scaling.objectives.base import Objective
from scaling.objectives.causal import Causal
from scaling.objectives.replies import Replies
from scaling.objectives.verify import Verify

__all__ = ["OBJECTIVES", "Causal", "Objective", "Replies", "Verify"]

OBJECTIVES: dict[str, type[Objective]] = {
    "causal": Causal,
    "replies": Replies,
    "verify": Verify,
}
