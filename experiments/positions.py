"""Two more tables of a study: the loss by position of its causal runs, and the n-gram model beside them."""

from typing import Any

import numpy as np
import pandas as pd
from etils import epath

from experiments.folder import StudyFolder
from experiments.jobs import Job
from scaling.config import digest
from scaling.data.store import TokenStore
from scaling.files import read_record, write_atomically, write_record
from scaling.train.positions import NGRAM_ORDER, NGRAM_TOKENS, Positions, score_ngram

TEXT_COLUMNS = ["corpus", "tokenizer", "context"]
POSITION_COLUMNS = ["run", "variant", "role", *TEXT_COLUMNS, "first", "last", "tokens", "loss"]
REFERENCE_COLUMNS = ["model", *TEXT_COLUMNS, "tokens", "loss", "bits_per_byte"]
BINS_PER_DOUBLING = 2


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
        folder.positions_table: pd.DataFrame(stretches, columns=POSITION_COLUMNS),
        folder.reference_table: pd.DataFrame(references, columns=REFERENCE_COLUMNS),
    }
    for path, table in tables.items():
        write_atomically(path, table.to_csv(index=False))
    return list(tables)


def _causal(jobs: list[Job]) -> list[Job]:
    return [job for job in jobs if job.point.run.recipe.objective.name == "causal" and not job.point.cast]


def _text_of(job: Job) -> dict[str, Any]:
    """Losses that agree in these were measured on the same windows."""
    manifest, context = job.store.manifest, job.point.run.recipe.model.context
    return {"corpus": f"c{manifest.corpus}", "tokenizer": f"v{manifest.tokenizer}", "context": context}


def _ngram(job: Job) -> dict[str, Any]:
    path = job.root / "references" / f"{digest(_text_of(job), NGRAM_ORDER, NGRAM_TOKENS)}.json"
    if not path.exists():
        assert isinstance(job.store, TokenStore)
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
