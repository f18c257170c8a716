"""Relative paths in a study start at its file, and those in an override at the working folder."""

import glob
import os
from collections.abc import Collection
from pathlib import Path

from more_itertools import always_iterable

from experiments.documents import NAMED, PATH_KEYS, PATHS, SELECTIONS, Document
from scaling.data.config import TFDS_PREFIX
from scaling.data.examples.config import BUILT_IN_PREFIX
from scaling.errors import UserError
from scaling.tasks import TASKS


def anchored(document: Document, folder: Path, names: Collection[str] = ()) -> Document:
    """With relative paths taken from `folder`. `names` are of variants and stages, and so are no paths."""
    named = {key: document[key] for key in NAMED if isinstance(document.get(key), dict)}
    names = names or {"base", *(name for section in named.values() for name in section)}
    if plugins := document.get("plugins"):
        listed = map(str, always_iterable(plugins))
        document = document | {
            "plugins": [_absolute(one, folder) if one.endswith(".py") else one for one in listed]
        }
    for role in SELECTIONS:
        if isinstance(own := document.get(role), dict) and own.get("of"):
            models = own["of"] if isinstance(own["of"], list) else [own["of"]]
            document = document | {role: own | {"of": [_model(str(one), folder, names) for one in models]}}
    for section, key in PATHS:
        path = document[section].get(key) if isinstance(document.get(section), dict) else None
        if isinstance(path, str | os.PathLike) and path:
            document = document | {section: document[section] | {key: _absolute(str(path), folder)}}
    if isinstance(probes := document.get("probes"), dict):
        files = {
            name: own | {"source": _absolute(str(own["source"]), folder)}
            for name, own in probes.items()
            if isinstance(own, dict) and own.get("source") and not str(own["source"]).startswith("builtin:")
        }
        document = document | {"probes": probes | files}
    if isinstance(axes := document.get("vary"), dict):
        for key in PATH_KEYS & axes.keys():
            paths = axes[key] if isinstance(axes[key], list) else [axes[key]]
            axes = axes | {key: [_absolute(str(path), folder) for path in paths]}
        document = document | {"vary": axes}
    for key, section in named.items():
        own = {name: anchored(own, folder, names) for name, own in section.items() if isinstance(own, dict)}
        document = document | {key: section | own}
    return document


def _model(name: str, folder: Path, names: Collection[str]) -> str:
    path = folder / os.path.expanduser(name)
    return os.path.normpath(path) if name not in names and os.path.isdir(path) else name


def _absolute(path: str, folder: Path) -> str:
    if path.startswith((TFDS_PREFIX, BUILT_IN_PREFIX)) or path in TASKS:
        return path
    if "://" in path:
        raise UserError(f"Data must be on a mounted disk, and {path} is not.")
    is_glob = glob.escape(path) != path and not (folder / path).exists()
    return os.path.normpath(
        os.path.join(glob.escape(str(folder)) if is_glob else folder, os.path.expanduser(path))
    )
