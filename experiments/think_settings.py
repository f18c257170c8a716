"""How a model is made to think: the options of `scaling think`, and the section `think` of a study."""

from typing import Annotated, Literal

from pydantic import Field

from scaling.config import Count, CountOrZero, Seed, Several, later
from scaling.generate.choice import Choice
from scaling.generate.unmasking import Remasking

MOST_SAMPLES = 1_000_000


class Thinking(Choice):
    problems: Count | None = 200  # None is all that a file holds
    samples: Annotated[Count, Field(le=MOST_SAMPLES)] = 16
    shots: CountOrZero = 0
    chat: bool = True  # where the model has a chat template
    max_tokens: Count | None = None  # by default the task's
    stop: Several[Annotated[str, Field(min_length=1)]] = ()  # besides the task's
    seed: Seed = 0
    budgets: Several[CountOrZero] = ()
    budget_samples: Annotated[Count, Field(le=MOST_SAMPLES)] = 4
    search_widths: Several[Annotated[Count, Field(le=MOST_SAMPLES)]] = ()
    steps: Several[Count] = later(())  # of a diffusion model; by default 1, 2, 4, ...
    remasking: Remasking = later("low_confidence")
    precision: Literal["bfloat16", "float32"] | None = None
