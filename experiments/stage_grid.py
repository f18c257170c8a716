"""From a stage to its runs: one for each parent, each model in another role, each seed and each budget."""

from collections.abc import Iterator
from itertools import product

from experiments.origins import Origins
from experiments.points import Data, Origin, Point
from experiments.sizing import Shapes, budgets_of, past_warmup, shape_of
from experiments.stage_settings import ROLES, Selection
from experiments.study import Size, Stage
from scaling.config import BY_RULE, given
from scaling.data.config import TokenizerConfig
from scaling.data.examples.config import ExamplesConfig
from scaling.errors import UserError
from scaling.files import cache_folder, write_atomically
from scaling.model.config import ModelConfig
from scaling.objectives import OBJECTIVES, Causal, Instruct, Objective, Replies
from scaling.plugins import with_code
from scaling.train.optimizer import OptimizerConfig
from scaling.train.run import Recipe, Run, TrainingConfig

LORA_RATE = 10  # times that of tuning every weight (Biderman et al. 2024)

type Cast = dict[str, Origin]


def stage_points(stage: Stage, origins: Origins, earlier: list[Point], shapes: Shapes) -> list[Point]:
    settings = stage.settings
    named = {} if stage.students else {"parent": settings.parent or Selection()}
    named |= {role: getattr(settings, role) for role in ROLES if getattr(settings, role)}
    choices = {
        role: origins.select(own, earlier, f"stages.{stage.entry}.{role}") for role, own in named.items()
    }
    several_kinds = len({origin.facts["variant"] or origin.label for origin in choices.get("parent", ())}) > 1
    points = []
    try:
        for cast, size in product(_casts(choices), stage.students or [settings]):
            kind = several_kinds and (cast["parent"].facts["variant"] or cast["parent"].label)
            points += _points(stage, f"{stage.name} of {kind}" if kind else stage.name, cast, size, shapes)
    except UserError as error:
        raise UserError(f"In stages.{stage.entry}: {error}") from error
    return points


def _casts(choices: dict[str, list[Origin]]) -> Iterator[Cast]:
    """Every combination. Where the first role's seed is found in another, it keeps to that seed."""
    first, *others = choices.values()
    for origin in first:
        alike = ([one for one in own if one.facts["seed"] == origin.facts["seed"]] or own for own in others)
        yield from (dict(zip(choices, chosen, strict=True)) for chosen in product([origin], *alike))


def _points(stage: Stage, variant: str, cast: Cast, size: Size, shapes: Shapes) -> Iterator[Point]:
    settings, first = stage.settings, next(iter(cast.values()))
    objective = (size.objective if stage.has_objective else _usual_objective(stage, cast)).among(
        cast.keys() - {"parent"}
    )
    size, data = size.replace(objective=objective), _data(stage, first, objective)
    if objective.only_samples and (size.tokens or size.tokens_per_param or size.flops or settings.quantize):
        raise UserError(f"The objective {objective.name} only samples: give no budget or quantize.")
    inherits = "parent" in cast and settings.inherit
    model = (
        _continued(stage, first, objective)
        if "parent" in cast
        else shape_of(size, first.config.vocab_size, shapes)
    )
    others = _others(cast, objective, model, inherits)
    sources = (
        ("tokenizer", first.tokenizer),
        *((role, one.name) for role, one in cast.items() if role != "parent"),
    )

    def recipe_for(ratio: float) -> Recipe:
        optimizer, training = _settings(stage, size, model, ratio, inherits)
        stages = {"lora": settings.lora, "quantize": settings.quantize, "cast": others}
        return Recipe(objective=objective, model=model, optimizer=optimizer, training=training, **stages)

    def at(recipe: Recipe, steps: int) -> Point:
        run = Run(
            recipe=with_code(recipe), steps=steps, parent=first.name if inherits else None, sources=sources
        )
        branched, factor = settings.branches and steps > 0, size.rules.rate_factor
        factor = factor if steps and size.optimizer.learning_rate == BY_RULE else None
        return Point(
            variant, "fit", run, data, size.execution, branched, factor, None, (*cast.items(),), stage.entry
        )

    usual, params = recipe_for(size.tuned_for), objective.count_params(model).params
    token_flops = usual.flops_per_step / usual.training.batch_tokens
    for seed in settings.seeds or [first.facts["seed"] or 0]:
        if not (size.tokens or size.tokens_per_param or size.flops):
            if settings.lora or not inherits:
                raise UserError("New weights need a budget. Give one of tokens, tokens_per_param or flops.")
            yield at(usual.replace(seed=seed, trains=False), 0)
            continue
        if not objective.trains:
            raise UserError(f"The objective {objective.name} only scores its parent. Drop the budget.")
        for tokens in sorted(budgets_of(size, model, not inherits, token_flops)):
            recipe = usual if settings.branches or inherits else recipe_for(tokens / params)
            yield past_warmup(
                at(recipe.replace(seed=seed), max(1, round(tokens / recipe.training.batch_tokens)))
            )


def _usual_objective(stage: Stage, cast: Cast) -> Objective:
    if "teacher" in cast:
        return OBJECTIVES["distill"].model_validate({})
    own = cast["parent"].objective
    if stage.settings.examples or (own.reads == "examples" and not stage.settings.corpus):
        return own if isinstance(own, Instruct) else Instruct()
    unfit = own.needs_cast or own.reads == "examples" or (isinstance(own, Replies) and stage.settings.corpus)
    return Causal() if unfit else own


def _data(stage: Stage, origin: Origin, objective: Objective) -> Data:
    """By default what the parent last trained on."""
    settings, last = stage.settings, origin.data or Data()
    if objective.reads == "examples":
        examples = settings.examples or last.examples or ExamplesConfig()
        if not (examples.source or examples.task):
            examples = examples.replace(task=last.task or (last.examples and last.examples.task))
        if settings.corpus or not (examples.source or examples.task):
            raise UserError(f"The objective {objective.name} needs `examples`, and no corpus.")
        return Data(examples=examples)
    if settings.examples:
        raise UserError(f"The objective {objective.name} reads a corpus, and no examples.")
    if not settings.corpus and origin.data and origin.objective.reads == "corpus":
        if (
            isinstance(objective, Replies) != isinstance(origin.objective, Replies)
            and objective != origin.objective
        ):
            raise UserError(f"The objective {objective.name} cannot read what {origin.label} trained on.")
        return origin.data
    lineage = origin.lineage
    corpus = settings.corpus or (lineage.corpus if isinstance(lineage, Data) else stage.corpus)
    if not corpus.source:
        raise UserError(f"Give `corpus` or `examples`, since no text comes with {origin.label}.")
    if isinstance(lineage, Data):
        return lineage if corpus == lineage.corpus else Data(corpus, tokens_of=lineage)
    path = cache_folder() / "tokenizers" / f"{origin.tokenizer}.model"
    if not path.exists():
        write_atomically(path, lineage.codec.vocabulary)
    return Data(corpus, TokenizerConfig(path=str(path)))


def _continued(stage: Stage, parent: Origin, objective: Objective) -> ModelConfig:
    """The parent's shape, on rows that may be shorter."""
    own, asked = parent.config, stage.settings.model
    context = asked.context if "context" in asked.model_fields_set else own.context
    if "context" not in asked.model_fields_set and parent.facts["tokens"] is None:
        context = min(context, stage.tuning["most_context"])
    if context > own.longest:
        raise UserError(f"model.context is {context:,}, and {parent.label} takes {own.longest:,} tokens.")
    model = own.replace(context=context, max_context=own.longest if context < own.longest else None)
    if objective == parent.objective and parent.data:  # which has its own tokens already
        return model
    adapted = objective.adapt(model := model.replace(scalar_head=False))
    if adapted.replace(scalar_head=False) != model:
        raise UserError(f"The objective {objective.name} needs another network than {parent.label} has.")
    return adapted


def _others(
    cast: Cast, objective: Objective, model: ModelConfig, inherits: bool
) -> tuple[tuple[str, ModelConfig], ...]:
    first, frozen = next(iter(cast.values())), objective.frozen_roles()
    if "reference" in frozen and not inherits:
        raise UserError(f"The objective {objective.name} needs a parent's weights.")
    others = {role: origin for role, origin in cast.items() if role != "parent"}
    others |= {"reference": first} if "reference" in frozen else {}
    for role, origin in others.items():
        objective.require_suits(role, origin.objective, origin.config)
        shares_rows = role in frozen or role == "teacher"  # who may write the rows instead of reading them
        if shares_rows and origin.config.longest < model.context:
            raise UserError(
                f"model.context is {model.context:,}, and the {role} takes {origin.config.longest:,}."
            )
        known = {origin.tokenizer, first.tokenizer} - {""}
        if shares_rows and (origin.config.vocab_size != model.vocab_size or len(known) > 1):
            raise UserError(f"The {role} {origin.label} has another tokenizer than {first.label}.")
    return tuple((role, origin.config.released) for role, origin in others.items())


def _settings(
    stage: Stage, size: Size, model: ModelConfig, ratio: float, inherits: bool
) -> tuple[OptimizerConfig, TrainingConfig]:
    """A parent's weights are tuned in smaller batches, at a share of the rate that suits those."""
    rules, training, row = size.rules, size.training, model.context * size.objective.sequences
    if training.batch_tokens % row and training.batch_tokens != BY_RULE:
        raise UserError(f"training.batch_tokens must be a multiple of the {row:,} tokens of one example.")
    rows = max(1, rules.apply(model, size.optimizer, training, ratio)[1].batch_tokens // row)
    batch = given(training.batch_tokens, row * (min(rows, stage.tuning["most_rows"]) if inherits else rows))
    training = training.replace(batch_tokens=batch)
    if inherits:
        share = size.objective.tuning_rate * (LORA_RATE if stage.settings.lora else 1)
        rules = rules.replace(rate_factor=rules.rate_factor * share)
        training = training.replace(
            warmup_tokens=given(training.warmup_tokens, batch * stage.tuning["warmup_steps"])
        )
    return rules.apply(model, size.optimizer, training, ratio)
