"""What the commands share: results go to standard output, as text or as one JSON document."""

import json
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click

INTERRUPTED = 130

json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON document.")


def print_json(document: Any) -> None:
    click.echo(json.dumps(document, indent=2, allow_nan=False))


@contextmanager
def resumable() -> Iterator[None]:
    """For work that saves as it goes. SIGTERM is taken like Ctrl-C."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    except KeyboardInterrupt:
        click.echo("\nStopped, and nothing saved is lost. Run the same command to resume.", err=True)
        raise SystemExit(INTERRUPTED) from None
