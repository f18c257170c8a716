"""Two more tables of a study: the loss by position of its causal runs, and the n-gram model beside them."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import jax
import numpy as np
import pandas as pd
from etils import epath

from experiments.folder import StudyFolder
from experiments.jobs import Job
from experiments.placement import Program
from scaling.config import digest
from scaling.errors import UserError
from scaling.files import read_record, write_atomically, write_record
from scaling.train.checkpoints import CONTENTS
from scaling.train.hosts import from_leader, is_leader
from scaling.train.layout import Machine
from scaling.train.positions import NGRAM_ORDER, NGRAM_TOKENS, Positions, score_ngram, stored_by_position
from scaling.train.trainer import compile_trainer, compiled_part

POSITIONS, REFERENCE = "positions.csv", "reference.csv"
TEXT_COLUMNS = ["corpus", "tokenizer", "context"]
POSITION_COLUMNS = ["run", "variant", "role", *TEXT_COLUMNS, "first", "last", "tokens", "loss"]
REFERENCE_COLUMNS = ["model", *TEXT_COLUMNS, "tokens", "loss", "bits_per_byte"]
BINS_PER_DOUBLING = 2


def score_older_runs(jobs: list[Job], machine: Machine, say: Callable[[str], None]) -> None:
    """Gives their loss by position to the runs that were stored without it. Every host calls this."""

    def can_be_scored(job: Job) -> bool:
        if job.folder.positions.exists() or not (job.folder.weights / CONTENTS).exists():
            return False
        # A laptop that only redraws the report must not start on the models of a cluster.
        result = job.folder.result()
        return result is not None and result.device_kind == jax.local_devices()[0].device_kind

    causal = {job.folder.name: job for job in _causal(jobs)}
    names = from_leader(lambda: [name for name, job in causal.items() if can_be_scored(job)])
    if names:
        say(f"Scoring {len(names)} earlier run(s) by position.")
    trainer_of = lru_cache(1)(lambda program: compile_trainer(*program, machine))
    for job in map(causal.__getitem__, names):
        try:
            trainer = trainer_of(Program(compiled_part(job.point.run.recipe), job.point.execution))
            positions = stored_by_position(trainer, job.folder.weights, job.store)
        except UserError as error:
            say(f"{job.point} has no loss by position. {error}")
            continue
        if is_leader():
            write_record(job.folder.positions, positions)


def write_positions(jobs: list[Job], folder: StudyFolder) -> list[epath.Path]:
    """Returns the two tables' paths."""
    stretches, references = [], []
    for job in _causal(jobs):
        if job.folder.positions.exists():
            labels = {"run": job.folder.name, "variant": job.point.variant, "role": job.point.role}
            stretches += _stretches(read_record(job.folder.positions), labels | _text_of(job))
    for job in {digest(_text_of(job)): job for job in _causal(jobs)}.values():
        ngram = _ngram(job) | _text_of(job)
        references.append(ngram)
        labels = {"run": ngram["model"], "variant": ngram["model"], "role": "reference"}
        stretches += _stretches(ngram["positions"], labels | _text_of(job))
    tables = {
        folder.root / POSITIONS: pd.DataFrame(stretches, columns=POSITION_COLUMNS),
        folder.root / REFERENCE: pd.DataFrame(references, columns=REFERENCE_COLUMNS),
    }
    for path, table in tables.items():
        write_atomically(path, table.to_csv(index=False))
    return list(tables)


def _causal(jobs: list[Job]) -> list[Job]:
    return [job for job in jobs if job.point.run.recipe.objective.name == "causal"]


def _text_of(job: Job) -> dict[str, Any]:
    """Losses that agree in these were measured on the same windows."""
    manifest, context = job.store.manifest, job.point.run.recipe.model.context
    return {"corpus": f"c{manifest.corpus}", "tokenizer": f"v{manifest.tokenizer}", "context": context}


def _ngram(job: Job) -> dict[str, Any]:
    path = job.root / "references" / f"{digest(_text_of(job), NGRAM_ORDER, NGRAM_TOKENS)}.json"
    if not path.exists():
        write_record(path, score_ngram(job.store, job.point.run.recipe.model.context))
    return read_record(path)


def _stretches(sums: Positions, labels: dict[str, Any]) -> list[dict[str, Any]]:
    """Of equal length on a log axis. A prediction at position p has p tokens to go on."""
    places = np.arange(1, len(sums["nats"]) + 1)
    firsts = np.unique(np.ceil(BINS_PER_DOUBLING * np.log2(places)), return_index=True)[1]
    nats, tokens = (np.add.reduceat(sums[key], firsts) for key in ("nats", "tokens"))
    return [
        labels | {"first": first + 1, "last": last, "tokens": int(count), "loss": total / count}
        for first, last, total, count in zip(firsts, [*firsts[1:], len(places)], nats, tokens, strict=True)
        if count
    ]
