"""`think`: draws and checks the replies of a model, or of all of a study's, to a task."""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

from etils import epath

from experiments.models import open_models
from experiments.progress import Progress
from experiments.reading import validate
from experiments.samples_table import open_samples
from experiments.think_settings import Thinking
from experiments.thinker import Thinker
from scaling.data.config import TFDS_PREFIX
from scaling.errors import UserError
from scaling.files import in_bucket
from scaling.generate.verifier import VERIFIERS, AnyVerifier
from scaling.generate.writers import writers
from scaling.model.language_model import LanguageModel
from scaling.tasks import TASKS, Task
from scaling.tasks.questions import Questions

type TaskSource = str | os.PathLike[str] | Task | None


def think(
    model: epath.PathLike,
    task: TaskSource = None,
    out: str | os.PathLike[str] = "samples.csv",
    *,
    task_settings: Mapping[str, Any] | None = None,
    verifier: epath.PathLike | None = None,
    quiet: bool = False,
    **settings: Any,
) -> Path:
    """Adds to the table `out` whatever it lacks, and returns its path. `settings` are those of `Thinking`.

    `task` is a generated task's name, a JSONL file or `tfds:NAME`, and by default the model's own.
    """
    thinking, path = validate(Thinking, settings, ""), _table_path(out)
    models, judges = open_models(model), open_models(verifier) if verifier else []
    if judges and not any(map(is_verifier, judges)):
        raise UserError(f"{verifier} is no verifier: train one with the objective `verify` or `reward`.")
    if all(map(is_verifier, models)):
        raise UserError(f"{model} is a verifier. Give it as --verifier, beside a model that it is to judge.")
    thinkers, verifier_for = [], verifier_finder(judges or models)
    for one in writers([one for one in models if not is_verifier(one)]):
        own = task_for(one, task, task_settings or {})
        judge = verifier_for(own, required=bool(judges) and own.form == "chain")
        thinkers.append(Thinker(one, own, thinking, judge))
    with open_samples(path) as table, Progress(quiet) as progress:
        for thinker in thinkers:  # all before any, so that a refusal does not come hours in
            thinker.check(table)
        for thinker in thinkers:
            thinker.fill(table, progress)
    return path


def is_verifier(model: LanguageModel) -> bool:
    return model.training.get("objective") in VERIFIERS


def verifier_finder(models: Sequence[LanguageModel]) -> Callable[..., AnyVerifier | None]:
    """`best_verifier` of these. Models that attempt one task share it, so its weights are read once."""
    return cache(partial(best_verifier, models))


def best_verifier(models: Sequence[LanguageModel], task: Task, required: bool = False) -> AnyVerifier | None:
    """Of the better kind that can judge the task, the one that was trained longest."""

    def rank(model: LanguageModel) -> tuple[int, int, int]:
        own = model.training  # the FLOPs of a Hugging Face model's descendant are unknown
        return list(VERIFIERS).index(own["objective"]), -(own["train_flops"] or 0), -own["train_tokens"]

    refusals = []
    for model in sorted(filter(is_verifier, models), key=rank):
        try:
            return VERIFIERS[model.training["objective"]](model, task)
        except UserError as error:
            refusals.append(error)
    if required:
        raise refusals[0]
    return None


def task_for(model: LanguageModel, task: TaskSource, settings: Mapping[str, Any]) -> Task:
    """The settings that a model was trained with hold for that task, unless others are given."""
    if isinstance(task, Task):
        return validate(type(task), task.model_dump() | dict(settings), "task.")
    own = model.task or {}
    name = os.fspath(task) if task else own.get("name")
    if name is None:
        raise UserError(f"{model.name} was not trained on a task, so name one with --task.")
    if name in TASKS:
        return validate(TASKS[name], (own if own.get("name") == name else {}) | dict(settings), "task.")
    if name.lower() == "gsm8k":
        name = f"{TFDS_PREFIX}gsm8k"
    if not (name.startswith(TFDS_PREFIX) or Path(name).expanduser().is_file()):
        raise UserError(f"The task {name} is not a file, nor gsm8k, tfds:NAME or one of {', '.join(TASKS)}.")
    return validate(Questions, {"source": name, **settings}, "task.")


def _table_path(out: str | os.PathLike[str]) -> Path:
    if in_bucket(out):
        raise UserError(f"Samples must go to a mounted disk, and {out} is not on one.")
    path = Path(out).expanduser()
    if path.is_dir() or not path.suffix:
        return path / "samples.csv"
    if path.suffix.lower() != ".csv":
        raise UserError(f"Samples are written as CSV, so {out} should end in .csv, or be a folder.")
    return path
