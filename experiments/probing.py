"""The stage of a sweep in which every finished run meets the study's probes. Each run keeps its scores."""

from functools import cache, lru_cache

import jax
from etils import epath

from analysis.summary import listing
from experiments.jobs import Job
from experiments.notices import Say
from experiments.study import Study
from experiments.workers import Worker
from scaling.config import digest
from scaling.data.config import PYTHON_SOURCE
from scaling.data.store import TokenStore
from scaling.errors import UserError
from scaling.files import read_record, write_record
from scaling.probes.alignment import Encoded, encode_examples
from scaling.probes.config import BUILT_IN
from scaling.probes.features import Reader
from scaling.probes.python_source import held_out_files, python_examples
from scaling.probes.records import read_examples
from scaling.probes.scores import PROBE_VERSION, probe_scores
from scaling.probes.task import ProbeTask
from scaling.train.finished import FinishedRun
from scaling.train.run import Store
from scaling.train.trainer import is_out_of_memory

type Scores = dict[Job, dict[str, float]]

UNTRAINED_SHARE = 0.2  # of the Python source, in a study that trains on none of it
REHEARSED_LABELS = 400


class Probing:
    """Reads the probes' data at once, so that a fault in it comes out before hours of training."""

    def __init__(self, study: Study, rehearsal: bool, say: Say) -> None:
        self._say = say
        self._tasks: dict[str, ProbeTask] = {}
        corpora = (variant.settings.corpus for variant in study.variants)
        share = min((own.held_out for own in corpora if own.source == PYTHON_SOURCE), default=UNTRAINED_SHARE)
        files = cache(held_out_files)

        for name, probe in study.probes.items():
            if kind := probe.kind:
                examples = read_examples(probe, kind)
            else:
                examples = python_examples(kind := BUILT_IN[probe.source], files(share))
                probe = probe.replace(max_labels=REHEARSED_LABELS) if rehearsal else probe
            self._tasks[name] = ProbeTask.gather(examples, kind, probe)
            say(f"Probe {name}: {_account(self._tasks[name])}")

    def scores(self, jobs: list[Job]) -> Scores:
        """Those that are on file."""
        return {job: self._columns(job) for job in jobs}

    def complete(self, jobs: list[Job], worker: Worker) -> Scores:
        if self._tasks and jax.process_count() > 1:
            self._say(
                "Probes take one host. Run this sweep again on one, and it will add those that are missing."
            )
        elif self._tasks:
            worker.alone("probes", lambda: self._probe(jobs))
        return self.scores(jobs)

    def _columns(self, job: Job) -> dict[str, float]:
        return {
            f"probe_{name}_{key}": value
            for name, task in self._tasks.items()
            if _path(job, task).exists()
            for key, value in read_record(_path(job, task)).items()
        }

    def _probe(self, jobs: list[Job]) -> None:
        done = [job for job in jobs if self._lacks(job) and (r := job.folder.result()) and r.status == "done"]
        if done:
            self._say(f"Probing {len(done)} runs.")

        @lru_cache(len(self._tasks))
        def encoded(task: ProbeTask, store: Store) -> list[Encoded]:
            assert isinstance(store, TokenStore)
            return encode_examples(task.examples, store.tokenizer)

        def probe(job: Job) -> None:
            recipe = job.point.run.recipe
            reader = Reader(recipe, FinishedRun(job.folder).read_weights())
            for task in self._lacks(job):
                examples = encoded(task, job.store)
                windowed = sum(len(each.tokens) > recipe.model.context for each in examples) / len(examples)
                write_record(_path(job, task), probe_scores(reader, task, examples) | {"windowed": windowed})

        for job in sorted(done, key=_shared_work):
            try:
                probe(job)
            except (UserError, ValueError, jax.errors.JaxRuntimeError) as error:  # the report is still due
                if not isinstance(error, UserError) and not is_out_of_memory(error):
                    raise
                reason = error if isinstance(error, UserError) else "It does not fit on one device."
                self._say(f"{job.point} is not probed. {reason}")
                continue
            scores = self._columns(job)
            losses = ", ".join(f"{name} {scores[f'probe_{name}_loss']:.4f}" for name in self._tasks)
            self._say(f"Probed {job.point}: {losses}")

    def _lacks(self, job: Job) -> list[ProbeTask]:
        return [task for task in self._tasks.values() if not job.point.cast and not _path(job, task).exists()]


def _account(task: ProbeTask) -> str:
    documents = len({example.document for example in task.examples})
    cut = f" {task.cut:,} examples were cut to max_characters." if task.cut else ""
    return (
        f"{len(task.labels):,} labels ({listing(task.classes)}) in {len(task.examples):,} examples from "
        f"{documents:,} documents.{cut}"
    )


def _shared_work(job: Job) -> tuple[str, str, int]:
    """In this order the examples are tokenized once for each tokenizer, and each shape is compiled once."""
    return job.store.manifest.tokenizer, job.point.variant, job.point.params


def _path(job: Job, task: ProbeTask) -> epath.Path:
    return job.folder.path / "probes" / f"{digest(PROBE_VERSION, task.digest)}.json"
