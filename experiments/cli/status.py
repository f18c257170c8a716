from dataclasses import asdict
from typing import Any

import click

from analysis.counts import format_count
from experiments.cli.output import json_option, print_json
from experiments.cli.study_options import print_columns
from experiments.clock import clock


@click.command()
@click.argument("folder", type=click.Path(file_okay=False))
@json_option
def status(folder: str, as_json: bool) -> None:
    """Show which runs of a study FOLDER are done, running or failed, and the time left.

    A loss in brackets is a running model's training loss on its last batch.
    """
    from experiments.monitor import status

    state = status(folder)
    if as_json:
        return print_json(asdict(state))
    print_columns(
        ["run", "variant", "role", "params", "tokens", "status", "loss", "MFU", "left"],
        map(_cells, state.runs),
    )
    click.echo(
        f"\n{state.done} done, {state.running} running, {state.failed} failed, {state.pending} pending."
    )
    if state.doing:
        click.echo(f"Now {state.doing}. Time left: {clock(state.seconds_left)}.")
    elif state.pending:
        click.echo("No sweep is at work. Run the same sweep again to resume.")


def _cells(run: dict[str, Any]) -> list[str]:
    counts = [format_count(run["params"]), format_count(run["tokens"])]
    state = f"step {run['step']:,} of {run['steps']:,.0f}" if run["status"] == "running" else run["status"]
    state = "paused" if run["reason"] == "paused" else state
    loss = (
        f"{run['loss']:.4f}"
        if run["loss"]
        else f"({run['training_loss']:.2f})"
        if run["training_loss"]
        else ""
    )
    pace = [
        f"{run['mfu']:.0%}" if run["mfu"] else "",
        clock(run["seconds_left"]) if run["seconds_left"] else "",
    ]
    return [run["run"], run["variant"], run["role"], *counts, state, loss, *pace]
