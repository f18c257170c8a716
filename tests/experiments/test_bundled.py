"""The studies that compare families, and `reasoning`, at toy size."""

import pandas as pd
import pytest

from experiments.reading import read_study

HEADINGS = {
    "reasoning": ["Test-time compute"],
    "objectives": ["Variants by bits per byte", "Variants by log loss of the probe syntax"],
    "architectures": ["Variants by loss", "Loss by position"],
    "tokenizers": ["Variants by bits per byte"],
}


@pytest.mark.parametrize("name", HEADINGS)
def test_it_rehearses_with_every_variant(scaling, name, tmp_path):
    scaling("sweep", name, "--rehearse", "--out", tmp_path)
    table, report = pd.read_csv(tmp_path / "runs.csv"), (tmp_path / "report.html").read_text()
    assert set(table.variant) == {variant.name for variant in read_study(name).variants}
    for _, trunk in table[table.role == "fit"].groupby("trunk"):
        assert trunk.loss.iloc[-1] < trunk.loss.iloc[0]
    assert [heading for heading in HEADINGS[name] if heading not in report] == []
