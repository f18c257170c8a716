import json
import subprocess
import sys

import pytest
from click.testing import CliRunner
from pytest import approx

from analysis import load_fit
from experiments.cli import main


def scaling(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def as_json(*arguments):
    return json.loads(scaling(*arguments, "--json").stdout)


def test_fit(inputs, tmp_path):
    result = scaling("fit", inputs / "tracker_export.csv", "--json", "--save", tmp_path / "fit.json")
    printed = json.loads(result.stdout)
    assert printed["coefficients"] == approx(
        {"E": 1.7, "A": 420, "B": 900, "alpha": 0.34, "beta": 0.31}, rel=1e-4
    )
    assert (printed["rows"], printed["intervals"]["E"]) == (25, approx([1.7, 1.7], rel=1e-4))
    assert "run-25" in result.stderr
    assert load_fit(tmp_path / "fit.json").objective == printed["objective"]


def test_fit_with_options(inputs):
    options = [
        "--column",
        "params=params_total",
        "--where",
        "tokens>1B",
        "--pin",
        "E=1.7",
        "--law",
        "coupled",
    ]
    printed = as_json("fit", inputs / "two_sizes_of_n.csv", *options)
    assert (printed["pinned"], printed["coefficients"]["k"]) == (["E"], approx(1, rel=1e-3))


def test_predict(inputs, tmp_path):
    (tmp_path / "planned.csv").write_text("Params (B),Tokens\n70,1.4T\n7,140B\n")
    printed = as_json("predict", inputs / "suffixes.csv", "--at", tmp_path / "planned.csv")
    assert [row["params"] for row in printed["predictions"]] == [70e9, 7e9]
    assert printed["predictions"][1]["loss"] == approx(2.2042, abs=1e-4)
    text = scaling("predict", inputs / "clean.csv", "--params", "7B", "--tokens", "140B").stdout
    assert "2.2042" in text and "Backtest" in text


def test_groups(study):
    folder = study(variants=("a", "b"))
    assert list(as_json("predict", folder, "--group-by", "variant", "--flops", "1e22")["groups"]) == [
        "a",
        "b",
    ]
    assert as_json("compare", folder)["multipliers"][0]["multiplier"] == approx(1, rel=2e-3)
    assert "--group-by" in scaling("fit", folder).stderr


def test_advice_and_report(study):
    folder = study()
    assert len(as_json("optimal", folder, "--flops", "1e22")["approaches"]) == 5
    assert as_json("cheapest", folder, "--loss", 2.3, "--served-tokens", "1T")["loss"] == approx(2.3)
    assert as_json("report", folder, "--where", "run=run-0") == {"report": str(folder / "report.html")}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["predict", "one_ratio.csv", "--flops", "1e22"], "No split"),
        (["predict", "three_rows.csv", "--flops", "1e22"], "Too few runs"),
        (["predict", "clean.csv", "--flops", "lots"], "not a count"),
        (["fit", "missing.csv"], "no table"),
        (["fit", "clean.csv", "--pin", "E"], "NAME=VALUE"),
        (["fit", "clean.csv", "--pin", "E=low"], "not a valid float"),
        (["fit", "clean.csv", "--column", "size=N"], "not one of the quantities"),
        (["cheapest", "clean.csv", "--loss", "2.3", "--law", "repeated"], "looks like unique_tokens"),
        (["compare", "clean.csv"], "two variants"),
    ],
)
def test_mistakes(inputs, arguments, message):
    result = scaling(arguments[0], inputs / arguments[1], *arguments[2:])
    assert result.exit_code != 0 and not result.stdout
    assert message in result.stderr


@pytest.mark.parametrize(
    ("code", "unwanted"),
    [
        ("import analysis.errors, analysis.counts", {"pandas", "scipy", "matplotlib"}),
        ("from analysis import fit, predict", {"matplotlib"}),
        ("from analysis import *", {"jax", "scaling", "experiments"}),
    ],
)
def test_what_an_import_loads(code, unwanted):
    loaded = subprocess.check_output(
        [sys.executable, "-c", f"{code}; import sys; print(*sys.modules)"], text=True
    )
    assert not unwanted & set(loaded.split())


def test_with_json_a_forecasts_warnings_reach_the_terminal(inputs):
    assert "untested" in scaling("predict", inputs / "clean.csv", "--flops", "1e25", "--json").stderr


def test_a_forecast_for_another_objective_is_refused(ladder, tmp_path):
    ladder().assign(objective="causal").to_csv(tmp_path / "runs.csv")
    (tmp_path / "planned.csv").write_text("params,tokens,objective\n7B,140B,masked\n")
    assert (
        "cannot forecast runs of 'masked'"
        in scaling("predict", tmp_path, "--at", tmp_path / "planned.csv").stderr
    )


def test_a_fit_is_never_saved_over_its_table(ladder, tmp_path):
    ladder().to_json(table := tmp_path / "runs.json")
    assert "overwrite the table" in scaling("fit", table, "--save", table).stderr


def test_whole_curves_are_fitted_only_if_asked(ladder, tmp_path):
    ladder().assign(run=lambda runs: runs.params).to_csv(tmp_path / "runs.csv")
    assert "--include-curves" in scaling("fit", tmp_path).stderr
    assert as_json("fit", tmp_path, "--include-curves", "--resamples", 0)["rows"] == 25
