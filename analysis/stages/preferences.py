"""What the stages on preferences show: how good reward models are, and what optimizing against them does."""

import pandas as pd

from analysis.stages.finding import Finding, Questions
from analysis.stages.preferences_curves import METHODS, RewardCurves
from analysis.stages.preferences_models import RewardModels
from analysis.stages.preferences_rows import with_families


def find(rows: pd.DataFrame, questions: Questions) -> list[Finding]:
    if not rows["kind"].isin(["reward", *METHODS]).any():
        return []
    rows = with_families(rows)
    on_pairs, policies = rows.dropna(subset="pair_accuracy"), rows[rows["kind"].isin(METHODS)]
    found = [(RewardModels, on_pairs), (RewardCurves, policies.dropna(subset="kl"))]
    return [finding.of(own) for finding, own in found if len(own)]
