import pandas as pd

from analysis.stages.finding import Finding, Questions


def find(rows: pd.DataFrame, questions: Questions) -> list[Finding]:
    return []
