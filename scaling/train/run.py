"""Everything that decides the result of a run, and nothing else."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, SerializeAsAny, ValidationInfo

from scaling.accounting.memory import Footprint
from scaling.accounting.params import ParamCounts
from scaling.config import BY_RULE, Config, Count, CountOrZero, digest, one_of
from scaling.data.store import TokenStore
from scaling.model.config import ModelConfig
from scaling.objectives import OBJECTIVES, Causal, Objective
from scaling.train.optimizer import OptimizerConfig

NUMERICS_VERSION = 1
"""Part of every name. It rises when the same settings come to give another result."""


def _named_objective(settings: Any, info: ValidationInfo) -> Any:
    settings = {"name": settings} if isinstance(settings, str) else settings
    if not isinstance(settings, dict):
        return settings
    name = one_of(OBJECTIVES)(str(settings.get("name", "causal")))
    return OBJECTIVES[name].model_validate(settings, context=info.context)


type AnyObjective = Annotated[SerializeAsAny[Objective], BeforeValidator(_named_objective)]
type Seed = Annotated[int, Field(ge=0, lt=2**31, strict=True)]


class TrainingConfig(Config):
    batch_tokens: Count = BY_RULE
    warmup_tokens: CountOrZero = BY_RULE
    cooldown: Annotated[float, Field(gt=0, lt=1)] = 0.2  # the share of a run's steps
    precision: Literal["bfloat16", "float32"] = "bfloat16"  # of the products; weights are always float32


class Recipe(Config):
    """A trunk: how to train, but not on what or for how long. Nothing in it is left to a rule."""

    objective: AnyObjective = Causal()
    model: ModelConfig
    optimizer: OptimizerConfig
    training: TrainingConfig
    seed: Seed = 0

    @property
    def counts(self) -> ParamCounts:
        return self.objective.count_params(self.model)

    @property
    def memory(self) -> Footprint:
        return Footprint(self.model, self.counts, self.training.precision)

    @property
    def rows(self) -> int:
        return self.training.batch_tokens // self.model.context

    @property
    def warmup_steps(self) -> int:
        return -(-self.training.warmup_tokens // self.training.batch_tokens)

    @property
    def flops_per_step(self) -> int:
        return self.rows * self.objective.flops_per_example(self.model)


class Run(Config):
    recipe: Recipe
    steps: Count
    parent: str | None = None  # the name of the run whose final weights this one starts from

    @property
    def fork(self) -> int:
        """How many steps are the trunk's. The rest are this run's own cooldown."""
        return self.steps - max(1, round(self.steps * self.recipe.training.cooldown))

    @property
    def tokens(self) -> int:
        return self.steps * self.recipe.training.batch_tokens

    @property
    def flops(self) -> int:
        return self.steps * self.recipe.flops_per_step

    @property
    def trunk(self) -> str:
        """Equal for runs that, on the same data, take the same steps until the first of them forks."""
        recipe = self.recipe.model_dump(mode="json", exclude={"training": {"cooldown"}})
        return digest(NUMERICS_VERSION, recipe, self.parent)

    def trunk_name(self, store: TokenStore) -> str:
        return "t" + digest(self.trunk, store.manifest.corpus, store.manifest.tokenizer)

    def name(self, store: TokenStore) -> str:
        # The letter keeps a spreadsheet from reading a name such as 12e345678901 as a number.
        return "r" + digest(self.trunk_name(store), self.fork, self.steps)
