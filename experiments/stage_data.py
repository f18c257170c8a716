"""What a stage reads, and to what end, where it does not say: by default as its parent last trained."""

from experiments.points import Cast, Data, Origin
from experiments.study import Stage
from scaling.data.config import TokenizerConfig
from scaling.data.examples.config import ExamplesConfig
from scaling.errors import UserError
from scaling.files import cache_folder, write_atomically
from scaling.objectives import Causal, Distill, Instruct, Objective, Replies


def usual_objective(stage: Stage, cast: Cast) -> Objective:
    if "teacher" in cast:
        return Distill()
    own, corpus = cast["parent"].objective, stage.settings.corpus
    if stage.settings.examples or (own.reads == "examples" and not corpus):
        return own if isinstance(own, Instruct) else Instruct()
    unfit = own.needs_cast or own.reads == "examples" or (isinstance(own, Replies) and corpus)
    return Causal() if unfit else own


def stage_data(stage: Stage, origin: Origin, objective: Objective) -> Data:
    """`origin` is the parent, or a student's teacher."""
    if objective.reads == "examples":
        examples = _examples(stage.settings.examples or ExamplesConfig(), origin.data or Data())
        if stage.settings.corpus or not (examples.source or examples.task):
            raise UserError(f"The objective {objective.name} needs `examples`, and no corpus.")
        return Data(examples=examples)
    if stage.settings.examples:
        raise UserError(f"The objective {objective.name} reads a corpus, and no examples.")
    if stage.settings.corpus or not origin.data or origin.objective.reads == "examples":
        return _in_tokens_of(origin, stage)
    if isinstance(objective, Replies) != bool(origin.data.task) and objective != origin.objective:
        raise UserError(f"The objective {objective.name} cannot read what {origin.label} trained on.")
    return origin.data


def _examples(own: ExamplesConfig, last: Data) -> ExamplesConfig:
    """A section that names no source changes only the keys that it has."""
    if own.source or own.task:
        return own
    changes = {key: getattr(own, key) for key in own.model_fields_set - {"source", "task"}}
    return (last.examples or ExamplesConfig(task=last.task)).replace(**changes)


def _in_tokens_of(origin: Origin, stage: Stage) -> Data:
    lineage = origin.lineage
    corpus = stage.settings.corpus or (lineage.corpus if isinstance(lineage, Data) else stage.corpus)
    if not corpus.source:
        raise UserError(f"Give `corpus` or `examples`, since no text comes with {origin.label}.")
    if isinstance(lineage, Data):
        return lineage if corpus == lineage.corpus else Data(corpus, tokens_of=lineage)
    path = cache_folder() / "tokenizers" / f"{origin.tokenizer}.model"
    if not path.exists():
        write_atomically(path, lineage.codec.vocabulary)
    return Data(corpus, TokenizerConfig(path=str(path)))
