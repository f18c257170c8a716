"""From a stage to its runs: one for each parent, each model in another role, each seed and each budget."""

from collections.abc import Iterator
from itertools import product

from experiments.origins import Origins
from experiments.points import Cast, Origin, Point
from experiments.sizing import Shapes, budgets_of, past_warmup, shape_of
from experiments.stage_data import stage_data, usual_objective
from experiments.stage_recipe import continued, stage_recipe
from experiments.stage_settings import ROLES, Selection
from experiments.study import Size, Stage
from scaling.config import BY_RULE
from scaling.errors import UserError
from scaling.model.config import ModelConfig
from scaling.objectives import Replaced, TwoWay
from scaling.objectives.preferences.pairs import Pairwise
from scaling.plugins import with_code
from scaling.train.run import Recipe, Run


def stage_points(stage: Stage, origins: Origins, earlier: list[Point], shapes: Shapes) -> list[Point]:
    settings, place = stage.settings, f"stages.{stage.entry}"
    named = {} if stage.students else {"parent": settings.parent or Selection()}
    named |= {role: getattr(settings, role) for role in ROLES if getattr(settings, role)}
    choices = {role: origins.select(own, earlier, f"{place}.{role}") for role, own in named.items()}
    # One variant is fitted as one recipe, so parents of several must not share it.
    mixed = len({origin.kind for origin in choices.get("parent", ())}) > 1
    points = []
    try:
        for cast, size in product(_casts(choices), stage.students or [settings]):
            variant = f"{stage.name} of {cast['parent'].kind}" if mixed else stage.name
            points += _points(stage, variant, cast, _with_objective(stage, cast, size), shapes)
    except UserError as error:
        raise UserError(f"In {place}: {error}") from error
    return points


def _casts(choices: dict[str, list[Origin]]) -> Iterator[Cast]:
    """Every combination. Where the first role's seed is found in another, it keeps to that seed."""
    first, *others = choices.values()
    for origin in first:
        alike = ([one for one in own if one.facts.seed == origin.facts.seed] or own for own in others)
        yield from (dict(zip(choices, chosen, strict=True)) for chosen in product([origin], *alike))


def _with_objective(stage: Stage, cast: Cast, size: Size) -> Size:
    objective = size.objective if stage.has_objective else usual_objective(stage, cast)
    if size.has_budgets and not objective.trains:
        raise UserError(f"The objective {objective.name} only scores its parent. Drop the budget.")
    if stage.settings.quantize and objective.only_samples:
        raise UserError(
            f"The objective {objective.name} samples its parent as stored. Quantize in a stage before."
        )
    if stage.settings.lora and isinstance(objective, Replaced | TwoWay):
        raise UserError(f"LoRA adapts one stack, and the objective {objective.name} has a second.")
    if not size.has_budgets and (stage.settings.lora or not stage.inherits):
        raise UserError("New weights need a budget. Give one of tokens, tokens_per_param or flops.")
    return size.replace(objective=objective.among(cast.keys() - {"parent"}))


def _points(stage: Stage, variant: str, cast: Cast, size: Size, shapes: Shapes) -> Iterator[Point]:
    first = next(iter(cast.values()))  # whose tokenizer the runs have
    data = stage_data(stage, first, size.objective)
    if stage.students:
        model = shape_of(size, first.config.vocab_size, shapes)
    else:
        model = continued(stage, first, size.objective)
    sources = ("tokenizer", first.tokenizer), *((role, cast[role].name) for role in ROLES if role in cast)
    if isinstance(size.objective, Pairwise) and not stage.inherits and "writer" not in cast:
        sources += (("writer", first.name),)  # it gives no weights, but may still write the pairs
    task = data.examples and data.examples.task  # whose checker may be a plugin's
    ancestry = {"parent": first.name, "generation": first.facts.generation + 1} if stage.inherits else {}
    seeds = stage.settings.seeds or [first.facts.seed or 0]
    for seed, (recipe, steps) in product(seeds, _lengths(stage, cast, size, model)):
        run = Run(recipe=with_code(recipe.replace(seed=seed), task), steps=steps, sources=sources, **ancestry)
        point = Point(
            variant, "fit", run, data, size.execution, False, cast=(*cast.items(),), entry=stage.entry
        )
        if steps:
            factor = size.rules.rate_factor if size.optimizer.learning_rate == BY_RULE else None
            point = past_warmup(point._replace(branched=stage.settings.branches, rate_factor=factor))
        yield point


def _lengths(stage: Stage, cast: Cast, size: Size, model: ModelConfig) -> Iterator[tuple[Recipe, int]]:
    """With the steps of each budget. An evaluation takes none."""
    recipe = stage_recipe(stage, cast, size, model, size.tuned_for)
    if not recipe.trains:
        yield recipe, 0
        return
    token_flops = recipe.flops_per_step / recipe.training.batch_tokens
    for tokens in sorted(budgets_of(size, model, not stage.inherits, token_flops)):
        if not stage.settings.branches and not stage.inherits:
            recipe = stage_recipe(stage, cast, size, model, tokens / recipe.counts.params)
        yield recipe, max(1, round(tokens / recipe.training.batch_tokens))
