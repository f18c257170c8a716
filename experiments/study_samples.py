"""The last stage of a sweep: the models of variants with a `think` section attempt their task."""

from pathlib import Path

import jax
from etils import epath

from experiments.folder import StudyFolder
from experiments.models import open_models
from experiments.progress import Progress
from experiments.samples_table import HEADER, open_samples
from experiments.study import Study
from experiments.thinker import Thinker
from experiments.thinking import is_verifier, verifier_finder
from experiments.workers import Worker
from scaling.config import digest
from scaling.errors import UserError
from scaling.files import cache_folder, in_bucket, names_in, write_atomically
from scaling.generate.writers import writers
from scaling.objectives import Verify
from scaling.train.folder import RunFolder


def require_verifiers(study: Study) -> None:
    """Before hours of training. A variant that searches needs another that trains a verifier."""
    judges = [variant for variant in study.variants if isinstance(variant.settings.objective, Verify)]
    for variant in study.variants:
        task, think = variant.settings.task, variant.settings.think
        if think and think.search_widths and task and task.form == "chain" and not judges:
            raise UserError("think.search_widths needs a verifier: add a variant with `objective: verify`.")


def sample_study(study: Study, folder: StudyFolder, worker: Worker, progress: Progress) -> None:
    if not any(variant.settings.think for variant in study.variants):
        return
    if jax.process_count() > 1:
        return progress.say("Sampling takes one host. Run this sweep again on one, and it will do the rest.")
    worker.alone("samples", lambda: _sample(study, folder, progress))


def _sample(study: Study, folder: StudyFolder, progress: Progress) -> None:
    """Each run keeps its own samples, and samples.csv is derived from them."""
    settings = {variant.name: variant.settings for variant in study.variants}
    models, lines = open_models(folder.root), [HEADER.decode()]
    verifier_for = verifier_finder(models)
    for model in writers(models):
        own = settings.get(model.training["variant"])  # a later stage has no section `think`
        if own and own.think and own.task and not is_verifier(model):
            thinker = Thinker(model, own.task, own.think, verifier_for(own.task))
            shelf = RunFolder(folder.root, model.training["run"]).samples
            lines += _filled(shelf / f"{thinker.digest}.csv", thinker, progress)
    _set_aside_foreign_rows(folder, lines, progress)
    write_atomically(folder.samples_table, "".join(lines))


def _filled(path: epath.Path, thinker: Thinker, progress: Progress) -> list[str]:
    """An object in a bucket cannot grow, so it is filled in the cache."""
    local = Path(cache_folder() / "samples" / f"{digest(str(path))}.csv" if in_bucket(path) else path)
    if in_bucket(path) and path.exists() and not local.exists():
        write_atomically(epath.Path(local), path.read_bytes().decode())
    with open_samples(local) as table:
        thinker.check(table)
        thinker.fill(table, progress)
        if in_bucket(path):
            path.write_bytes(local.read_bytes())
        return table.lines(thinker.wanted())


def _set_aside_foreign_rows(folder: StudyFolder, lines: list[str], progress: Progress) -> None:
    old = folder.samples_table.read_bytes() if folder.samples_table.exists() else b""
    foreign = set(old.splitlines()) - {line.encode().rstrip(b"\n") for line in lines}
    for run in folder.begun_runs() if foreign else ():
        shelf = RunFolder(folder.root, run).samples
        for name in names_in(shelf):
            foreign -= set((shelf / name).read_bytes().splitlines())
    if foreign:
        kept = folder.root / f"samples-{digest(old.hex())}.csv"
        kept.write_bytes(old)
        progress.say(f"samples.csv had rows that no sweep drew. It is kept as {kept.name}.")
