"""What the stages on preferences show: how good reward models are, and what optimizing against them does."""

import pandas as pd

from analysis.stages.finding import Finding, Questions
from analysis.stages.preferences.curves import METHODS, RewardCurves
from analysis.stages.preferences.models import RewardModels
from analysis.stages.table import ROLES


def find(rows: pd.DataFrame, questions: Questions) -> list[Finding]:
    learnt_from = rows["reward"].map(dict(zip(rows["run"], rows["labels"], strict=True)).get)
    rows = rows.assign(reward_labels=learnt_from, **{role: rows[f"{role}_name"] for role in ROLES})
    on_pairs, policies = rows.dropna(subset="pair_accuracy"), rows[rows["kind"].isin(METHODS)]
    found = [(RewardModels, on_pairs), (RewardCurves, policies.dropna(subset="kl"))]
    return [finding.of(own) for finding, own in found if len(own)]
