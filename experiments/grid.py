"""From a study to its runs, in the order in which they train."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import product
from statistics import median_high
from typing import Any, Literal, NamedTuple

from analysis.counts import format_count
from experiments.study import Size, Study, Variant
from scaling.config import BY_RULE, digest
from scaling.data.config import CorpusConfig, TokenizerConfig
from scaling.data.tokenizers import load_tokenizer
from scaling.data.tokenizers.sentence_piece import symbol_tokenizer
from scaling.errors import UserError
from scaling.model.config import ModelConfig
from scaling.model.dial import shape_for
from scaling.objectives import Diffusion, Objective, Replies
from scaling.tasks import Generated
from scaling.train.layout import Execution
from scaling.train.run import Recipe, Run

MAX_RUNS = 10_000

type Role = Literal["fit", "check", "rate"]
type Shapes = dict[str, dict[str, Any]]
"""The dial's answers so far. A study folder keeps them, so that a new dial changes no old model."""


class Data(NamedTuple):
    corpus: CorpusConfig
    tokenizer: TokenizerConfig
    task: Generated | None  # which stands in for both

    def __str__(self) -> str:
        name, form = (self.task.name, self.task.form) if self.task else (self.corpus.source, self.tokenizer)
        return f"{name} ({form})"

    @property
    def vocab_size(self) -> int:
        if self.task:
            return symbol_tokenizer(self.task.symbols()).vocab_size
        path = self.tokenizer.path
        return load_tokenizer(path).vocab_size if path else self.tokenizer.size


class Neighbour(NamedTuple):
    """What a run of a rate check is: another run, at a multiple of its rate."""

    of: Run
    multiple: float


class Point(NamedTuple):
    """A run and its place in the study. Two variants that come to the same run share it."""

    variant: str
    role: Role
    run: Run
    data: Data
    execution: Execution
    branched: bool
    rate_factor: float | None = None  # None where the study fixes the rate itself
    neighbour: Neighbour | None = None

    @property
    def rate_multiple(self) -> float:
        return self.neighbour.multiple if self.neighbour else 1.0

    @property
    def params(self) -> int:
        return self.run.recipe.counts.params

    def __str__(self) -> str:
        variant = "" if self.variant == "base" else f"{self.variant}: "
        seed = f", seed {self.run.recipe.seed}" if self.run.recipe.seed else ""
        rate = f", at {self.rate_multiple:g}x the rate" if self.neighbour else ""
        return f"{variant}{format_count(self.params)} on {format_count(self.run.tokens)} tokens{seed}{rate}"


def describe(point: Point) -> dict[str, Any]:
    """The columns of a run that are known before it trains."""
    run, recipe = point.run, point.run.recipe
    return {
        "variant": point.variant,
        "role": point.role,
        "seed": recipe.seed,
        "objective": _with_settings(recipe.objective),
        "architecture": recipe.model.architecture,
        **recipe.counts._asdict(),
        "tokens": run.tokens,
        "flops": run.flops,
        "flops_6nd": 6 * point.params * run.tokens,
        "width": recipe.model.width,
        "depth": recipe.model.depth,
        "steps": run.steps,
        "batch_tokens": recipe.training.batch_tokens,
        "learning_rate": recipe.optimizer.learning_rate,
        "rate_factor": point.rate_factor,
        "rate_multiple": point.rate_multiple,
        "optimizer": recipe.optimizer.name,
    }


def _with_settings(objective: Objective) -> str:
    """Such as "masked rate=0.3": another setting gives another loss."""
    settings = objective.model_dump(mode="json", exclude_defaults=True, exclude={"name"})
    return " ".join([objective.name, *(f"{key}={value}" for key, value in settings.items())])


def build_grid(study: Study, shapes: Shapes | None = None) -> list[Point]:
    """Small models first, the budgets of a trunk in rising order, and the checks last."""
    shapes = {} if shapes is None else shapes
    points: dict[tuple[str, Run], Point] = {}
    for variant in study.variants:
        for point in _points(variant, shapes):
            if points.setdefault((variant.name, point.run), point).role != point.role != "rate":
                raise UserError(f"The check ({point}) is also in the grid that it is meant to test.")
            if len(points) > MAX_RUNS:
                raise UserError(f"A study may have {MAX_RUNS:,} runs, and this one has more.")
    variants = [variant.name for variant in study.variants]
    return sorted(
        points.values(),
        key=lambda p: (
            p.role == "check",
            p.params,
            variants.index(p.variant),
            p.role == "rate",
            p.rate_multiple,
            p.run.recipe.seed,
            p.run.tokens,
        ),
    )


def idle_overrides(points: list[Point]) -> list[str]:
    """Warnings of variants that do not differ. Their equal losses would read as "no effect"."""
    runs, twins = defaultdict(set), defaultdict(list)
    for point in points:
        if not point.neighbour:
            runs[point.variant].add((point.data, point.run))
    for variant, own in runs.items():
        twins[frozenset(own)].append(variant)
    return [
        f"The variants {' and '.join(names)} come to the very same runs. If they should differ, look for a "
        "setting that outranks theirs: a fixed rate or batch outranks `rules` and `tuned_for`."
        for names in twins.values()
        if len(names) > 1
    ]


def steps_to_execute(points: list[Point]) -> list[int]:
    """For each point, the steps that no earlier one has taken for it."""
    forks, seen, steps = defaultdict(lambda: [0]), set(), []
    for point in points:
        run = point.run
        trunk = forks[point.data, run.trunk] if point.branched else [0]
        start = run.steps if (point.data, run) in seen else max(fork for fork in trunk if fork <= run.fork)
        steps.append(run.steps - start)
        trunk.append(run.fork)
        seen.add((point.data, run))
    return steps


def _points(variant: Variant, shapes: Shapes) -> Iterator[Point]:
    settings = variant.settings
    data = Data(settings.corpus, settings.tokenizer, settings.task)
    vocab_size = data.vocab_size

    def at(role: Role, size: Size, model: ModelConfig, tokens: float, seed: int) -> Point:
        ratio = size.tuned_for if settings.branches else tokens / size.objective.count_params(model).params
        optimizer, training = size.rules.apply(model, size.optimizer, size.training, ratio)
        recipe = Recipe(objective=size.objective, model=model, optimizer=optimizer, training=training)
        run = Run(recipe=recipe.replace(seed=seed), steps=max(1, round(tokens / training.batch_tokens)))
        factor = size.rules.rate_factor if size.optimizer.learning_rate == BY_RULE else None
        return _past_warmup(Point(variant.name, role, run, data, size.execution, settings.branches, factor))

    def shaped(size: Size) -> tuple[Size, ModelConfig]:
        _require_match(size, data.task)
        return size, _shape(size, vocab_size, shapes)

    for check in variant.check:
        if check.objective not in [size.objective for size in variant.fit]:
            raise UserError(
                f"A check of the objective {check.objective.name} has a grid that cannot forecast it."
            )
    roles: dict[Role, tuple[Size, ...]] = {"fit": variant.fit, "check": variant.check}
    for role, sizes in roles.items():
        for size, model in map(shaped, sizes):
            for tokens, seed in product(_budgets(size, model, role), settings.seeds):
                yield at(role, size, model, tokens, seed)

    # The smallest size is the cheapest, and its middle budget is nearest to all the others.
    size, model = min(map(shaped, variant.fit), key=lambda own: own[0].objective.count_params(own[1]).params)
    tokens = median_high(_budgets(size, model, "fit"))
    for multiple, seed in product(settings.rate_check, settings.seeds):
        own, other = (at("rate", each, model, tokens, seed) for each in (size, _at_rate(size, multiple)))
        if other.run != own.run:
            yield other._replace(neighbour=Neighbour(own.run, multiple))


def _at_rate(size: Size, multiple: float) -> Size:
    """By the setting that a user would change, so that a study which does so finds this run trained."""
    if size.optimizer.learning_rate == BY_RULE:
        return size.replace(rules=size.rules.replace(rate_factor=size.rules.rate_factor * multiple))
    return size.replace(
        optimizer=size.optimizer.replace(learning_rate=size.optimizer.learning_rate * multiple)
    )


def _require_match(size: Size, task: Generated | None) -> None:
    objective, context = size.objective, size.model.context
    if isinstance(objective, Replies) and not task:
        raise UserError(f"The objective {objective.name} trains on a task, and the study names none.")
    if task and not isinstance(objective, Replies | Diffusion):
        raise UserError(
            f"The objective {objective.name} trains on a corpus. For a task use replies, verify or diffusion."
        )
    if task and context < task.context_needed():
        raise UserError(
            f"model.context is {context}, and the longest problem of {task.name} takes "
            f"{task.context_needed()} tokens. Leave model.context out, or lower task.difficulty."
        )


def _shape(size: Size, vocab_size: int, shapes: Shapes) -> ModelConfig:
    objective = size.objective
    asked = objective.adapt(size.model.replace(vocab_size=vocab_size))
    adds_weights = type(objective).count_params is not Objective.count_params
    key = digest(size.size, asked.model_dump(exclude_unset=True), *[objective] * adds_weights)
    if key not in shapes:
        shapes[key] = shape_for(size.size, asked, objective.count_params).model_dump()
    return ModelConfig.model_validate(shapes[key])


def _budgets(size: Size, model: ModelConfig, role: Role) -> list[float]:
    """In tokens."""
    params = size.objective.count_params(model).params
    if size.flops:
        budgets = [flops * model.context / size.objective.flops_per_example(model) for flops in size.flops]
        low, high = size.ratio_range
        if kept := [tokens for tokens in budgets if role == "check" or low <= tokens / params <= high]:
            return kept
        raise UserError(
            f"No FLOP budget gives the {format_count(params)} model {low:g} to {high:g} tokens a parameter. "
            "Drop that size, or widen ratio_range."
        )
    if budgets := [*size.tokens, *(ratio * params for ratio in size.tokens_per_param)]:
        return budgets
    raise UserError("The study has no budgets. Give one of tokens, tokens_per_param or flops.")


def _past_warmup(point: Point) -> Point:
    run = point.run
    if run.fork < run.recipe.warmup_steps:
        raise UserError(
            f"The run ({point}) would start to cool at step {run.fork}, inside its warm-up of "
            f"{run.recipe.warmup_steps} steps. Raise the budget, or lower training.warmup_tokens."
        )
    return point
