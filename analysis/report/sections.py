"""What the report says about one recipe. A part that the runs cannot support gives its reason instead."""

import base64
import io
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from analysis import plots
from analysis.advice.approaches import approaches
from analysis.counts import format_count
from analysis.errors import AnalysisError
from analysis.fitting.procedure import fit
from analysis.forecast.forecaster import Forecaster
from analysis.forecast.prediction import Forecast
from analysis.plots.forecasts import draw_checks
from analysis.summary import Block, format_range
from analysis.tables import Runs, Table
from analysis.tables.folder import study_checks, study_curves
from analysis.tables.grid import why_no_split

DEFAULT_REACH = (10, 100)  # times the largest run's FLOPs


@dataclass
class Section:
    title: str
    lead: list[str] = field(default_factory=list)
    figures: list[tuple[str, str]] = field(default_factory=list)  # caption, data URL
    blocks: list[Block] = field(default_factory=list)

    @contextmanager
    def explaining_failure(self) -> Iterator[None]:
        try:
            yield
        except AnalysisError as error:
            self.blocks.append(str(error))

    def draw(self, caption: str, plot: Callable[[Axes], Axes]) -> None:
        # Small, so that its text is still legible when it is as wide as a phone.
        figure, svg = Figure(figsize=(4.8, 3.5)), io.BytesIO()
        figure.subplots_adjust(left=0.16, right=0.92, bottom=0.14, top=0.97)
        with self.explaining_failure():
            if legend := plot(figure.add_subplot()).get_legend():  # one above the axes needs room
                overshoot = legend.get_window_extent().y1 / figure.bbox.height - 1
                figure.subplots_adjust(top=0.97 - max(overshoot, 0))
            with matplotlib.rc_context({"svg.hashsalt": "report"}):
                figure.savefig(
                    svg, format="svg", metadata=dict.fromkeys(["Date", "Creator", "Format", "Type"])
                )
            self.figures.append(
                (caption, "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode())
            )


def describe(table: Table, runs: Runs, flops: Sequence[float], brief: bool) -> list[Section]:
    """The answer comes first. A brief account, one of several, keeps only the figures of the runs."""
    checks = study_checks(table, runs)
    answer = Section("Forecast", lead=[_check_sentence(check) for _, check in checks.iterrows()])
    split, law, data = Section("Compute-optimal size"), Section("Additive law"), Section("Runs")

    if len(runs) and len(checks):
        caption = "Loss against FLOPs, with the stored forecast and its result"
        answer.draw(caption, lambda ax: draw_checks(plots.plot_frontier(runs, ax), checks))
    with answer.explaining_failure():
        forecast = _forecast(runs, flops)
        _describe_forecast(answer, forecast, brief)
        # What may make the answer wrong stands beside it; the account of the rows stands under Runs.
        answer.blocks += runs.notes + _without(forecast.forecaster.runs.caveats(), runs.caveats())
    if len(runs) and not answer.figures:
        answer.draw("Loss against FLOPs", partial(plots.plot_frontier, runs))

    with law.explaining_failure():
        fitted = fit(runs.tuned(), resamples=300)
        law.blocks += _without(fitted.summary(), runs.caveats())
        if not brief:
            law.draw("Residuals", partial(plots.plot_residuals, fitted))
        with split.explaining_failure():
            found = approaches(fitted, curves=study_curves(table, runs), flops=flops[0] if flops else None)
            split.blocks += _without(found.summary(), runs.caveats() + fitted.warnings)
            if found.disagree and answer.lead:
                answer.lead.append(found.verdict)
            if not brief and len(found.estimates):
                split.draw(
                    "The best size by each approach, and its exponent", partial(plots.plot_optima, found)
                )
                split.draw("IsoFLOP curves", partial(plots.plot_isoflop, runs))
                law.draw("Contours of loss", partial(plots.plot_contours, fitted))

    if curves := study_curves(table, runs, with_left_out=True):
        data.draw("Training curves", partial(plots.plot_curves, curves))
    data.blocks += [*runs.summary(), *([_run_table(runs)] if len(runs) else [])]
    return [section for section in (answer, split, law, data) if section.blocks or section.figures]


def _without(blocks: Sequence[Block], said_elsewhere: list[str]) -> list[Block]:
    return [block for block in blocks if not (isinstance(block, str) and block in said_elsewhere)]


def _describe_forecast(section: Section, forecast: Forecast, brief: bool) -> None:
    section.lead.append(_forecast_sentence(forecast))
    section.blocks += [forecast.table(), forecast.method, *forecast.backtest_summary(), *forecast.notes]
    if not (brief and section.figures):
        section.draw("Loss against FLOPs, and the forecast beyond", partial(plots.plot_forecast, forecast))
    if not brief and len(forecast.backtest):
        section.draw("Backtest", partial(plots.plot_backtest, forecast))


def _forecast(runs: Runs, flops: Sequence[float]) -> Forecast:
    forecaster = Forecaster(runs)
    targets = pd.DataFrame({"flops": flops or runs["flops"].max() * np.array(DEFAULT_REACH)})
    if why_no_split(runs):
        # No split can be advised, so carry on in the direction in which the sweep has grown.
        growth = np.polyfit(np.log(runs["flops"]), np.log(runs["params"]), 1)
        targets["params"] = np.exp(np.polyval(growth, np.log(targets.flops)))
    return Forecast(forecaster.at(targets), forecaster)


def _forecast_sentence(forecast: Forecast) -> str:
    run = forecast.predictions.iloc[0]
    model = f"{format_count(run.params)} parameters on {format_count(run.tokens)} tokens"
    advice = (
        f"{model} (not a tuned split)"
        if why_no_split(forecast.forecaster.runs)
        else f"the best split, {model},"
    )
    return (
        f"With {format_count(run.flops)} FLOPs ({format_count(forecast.reach.iloc[0])}x the largest run), "
        f"{advice} should reach a loss of {run.loss:.3f} (90% interval {format_range(run.low, run.high)})."
    )


def _check_sentence(check: pd.Series) -> str:
    run = (
        f"The check run ({format_count(check['params'])} parameters, {format_count(check['tokens'])} tokens)"
    )
    loss, forecast, low, high = (check[key] for key in ("loss", "forecast", "forecast_low", "forecast_high"))
    outcome = f"its status is {check['status']}" if np.isnan(loss) else f"it reached {loss:.3f}"
    if np.isnan(forecast):
        return f"{run} has no stored forecast; {outcome}."
    if not np.isnan(loss):
        where = "inside" if low <= loss <= high else "outside"
        outcome += f", {where} the interval. The forecast's error is {forecast / loss - 1:+.1%}"
    return f"{run} was forecast at {forecast:.3f} (90% interval {format_range(low, high)}); {outcome}."


def _run_table(runs: Runs) -> pd.DataFrame:
    rows = runs.frame.sort_values(["params", "tokens"])
    counts = rows[["params", "tokens", "flops"]].map(format_count)
    return counts.assign(loss=rows.loss.map("{:.4f}".format), run=rows.run)
