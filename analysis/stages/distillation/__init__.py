"""What distilling gives, and when it pays. See docs/distillation.md."""

import pandas as pd

from analysis.stages.distillation.choice import Choice
from analysis.stages.distillation.paths import paths_of, seed_noise
from analysis.stages.distillation.students import Students
from analysis.stages.finding import Finding, Questions
from analysis.stages.groups import comparable

DATA = ["corpus", "tokenizer"]


def find(rows: pd.DataFrame, questions: Questions) -> list[Finding]:
    new_weights = (rows["stage"] == "") | ~rows["inherits"]
    wanted = (rows["kind"] == "distill") | (new_weights & (rows["objective"] == "causal"))
    trained = rows.loc[wanted & (rows["steps"] != 0)]
    taught = trained.loc[trained["kind"] == "distill", DATA].drop_duplicates()
    findings = []
    for where, own in comparable(trained.merge(taught, on=DATA), DATA).items():
        # The row of a teacher that only wrote text may still tell its loss on this data.
        losses = dict(zip(own["run"], own["loss"], strict=True))
        own["teacher_loss"] = own["teacher_loss"].fillna(own["teacher"].map(losses.get).astype(float))
        paths = paths_of(own)
        students, scratch = [p for p in paths if p.teacher], [p for p in paths if not p.teacher]
        findings += [
            Students(f"Distilled students{where}", students, scratch),
            Choice(f"Distil or train from scratch{where}", students, scratch, seed_noise(own), questions),
        ]
    return findings
