"""What a model is trained to do. A new objective is one file here and one entry in the table."""

from scaling.objectives.base import Objective
from scaling.objectives.best_of_n import BestOfN
from scaling.objectives.causal import Causal
from scaling.objectives.denoise import Denoise
from scaling.objectives.diffusion import Diffusion
from scaling.objectives.distill import Distill
from scaling.objectives.dpo import Dpo
from scaling.objectives.in_context import InContext
from scaling.objectives.instruct import Instruct
from scaling.objectives.masked import Masked
from scaling.objectives.ppo import Ppo
from scaling.objectives.prefix import Prefix
from scaling.objectives.replaced import Replaced
from scaling.objectives.replies import Replies
from scaling.objectives.reward import Reward
from scaling.objectives.spans import Spans
from scaling.objectives.two_way import TwoWay
from scaling.objectives.verify import Verify

__all__ = [
    "OBJECTIVES",
    "BestOfN",
    "Causal",
    "Denoise",
    "Diffusion",
    "Distill",
    "Dpo",
    "InContext",
    "Instruct",
    "Masked",
    "Objective",
    "Ppo",
    "Prefix",
    "Replaced",
    "Replies",
    "Reward",
    "Spans",
    "TwoWay",
    "Verify",
]

OBJECTIVES: dict[str, type[Objective]] = {
    "causal": Causal,
    "denoise": Denoise,
    "prefix": Prefix,
    "spans": Spans,
    "masked": Masked,
    "replaced": Replaced,
    "diffusion": Diffusion,
    "two_way": TwoWay,
    "replies": Replies,
    "verify": Verify,
    "instruct": Instruct,
    "distill": Distill,
    "reward": Reward,
    "dpo": Dpo,
    "ppo": Ppo,
    "best_of_n": BestOfN,
    "in_context": InContext,
}
