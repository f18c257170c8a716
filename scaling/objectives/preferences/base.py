"""The objectives that rate replies, and who may help them."""

from collections.abc import Collection
from typing import ClassVar, Literal, Self

from scaling.config import Count
from scaling.errors import UserError
from scaling.model.config import ModelConfig
from scaling.objectives.base import Objective

TOY_TOKENS = 32


class Preferring(Objective):
    max_tokens: Count = 256  # of a reply that is drawn

    reads: ClassVar[Literal["corpus", "examples"]] = "examples"
    roles: ClassVar[set[str]]  # those that a stage may fill

    def among(self, roles: Collection[str]) -> Self:
        return super().among(set(roles) - self.roles)

    def require_suits(self, role: str, trained_by: Objective, other: ModelConfig) -> None:
        rewards = trained_by.name == "reward"
        writes = trained_by.continues_text() and other.architecture == "decoder"
        wanted, suits = {
            "reward": ("a reward model", rewards),
            "judge": ("a reward model or a causal language model", rewards or writes),
        }.get(role, ("a causal language model", writes))
        if not suits:
            raise UserError(
                f"The {'parent' if role == 'reference' else role} must be {wanted}, and it is of the kind "
                f"{other.architecture}, with the objective {trained_by.name}."
            )

    def toy(self) -> Self:
        return self.replace(max_tokens=min(self.max_tokens, TOY_TOKENS))
