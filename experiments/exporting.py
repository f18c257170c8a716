"""Writes a finished run as a Hugging Face model. docs/export.md describes the files."""

import json
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import jax
import numpy as np
import safetensors.numpy
from etils import epath

from scaling.data.huggingface_codec import OPENS_WITH_BOS
from scaling.data.huggingface_tokenizer import exported
from scaling.data.store import TOKENIZER
from scaling.errors import UserError
from scaling.files import in_bucket
from scaling.model.huggingface import huggingface_config, huggingface_weights
from scaling.model.language_model import Arrays
from scaling.objectives import Causal
from scaling.train.finished import FinishedRun, run_folder


def export(run: epath.PathLike, out: epath.PathLike) -> Path:
    """Writes the run in the folder `run`, which is STUDY/runs/NAME, to the new or empty folder `out`."""
    folder = run_folder(run)
    finished, out = FinishedRun(folder), _free_folder(out)
    recipe, tokenizer = finished.recipe, finished.tokenizer
    if not isinstance(recipe.objective, Causal):
        raise UserError(f"Only causal models can be exported, and {folder.name} is {recipe.objective.name}.")
    config = huggingface_config(recipe.model, tokenizer.end_of_text)
    converted = exported(tokenizer, recipe.model.context)
    if differences := "; ".join(converted.differences):
        warnings.warn(f"The exported tokenizer may give other tokens for: {differences}.", stacklevel=2)
    documents = {
        "tokenizer.json": converted.pipeline,
        "tokenizer_config.json": converted.config | {OPENS_WITH_BOS: True},
        "config.json": config,  # last: it makes it a model
    }
    # safetensors writes an array's memory as it lies, whatever its strides.
    tensors = jax.tree.map(np.ascontiguousarray, huggingface_weights(finished.read_weights()))

    with _all_or_nothing(out, ["model.safetensors", TOKENIZER, *documents]):
        _write_tensors(out / "model.safetensors", tensors)
        if converted.sentencepiece:
            (out / TOKENIZER).write_bytes(converted.sentencepiece)
        for name, document in documents.items():
            (out / name).write_text(json.dumps(document, indent=1, ensure_ascii=False), encoding="utf-8")
    return out


def _free_folder(out: epath.PathLike) -> Path:
    if in_bucket(out):
        raise UserError(f"An export must go to a mounted disk, and {out} is not on one.")
    path = Path(out).expanduser()
    # Even a file that is not overwritten, such as special_tokens_map.json, can change what is loaded.
    if path.exists() and (path.is_file() or any(not file.name.startswith(".") for file in path.iterdir())):
        raise UserError(f"{path} is in use. Export to a new or empty folder.")
    return path


def _write_tensors(path: Path, tensors: Arrays) -> None:
    path.touch()
    usual_mode = path.stat().st_mode  # safetensors would let only the owner read it
    try:
        safetensors.numpy.save_file(tensors, path, metadata={"format": "pt"})
    except safetensors.SafetensorError as error:
        raise UserError(f"Cannot write {path}: {error}") from error
    path.chmod(usual_mode)


@contextmanager
def _all_or_nothing(out: Path, names: list[str]) -> Iterator[None]:
    """After a full disk or Ctrl-C the folder is empty again, so that the same command can be repeated."""
    out.mkdir(parents=True, exist_ok=True)
    try:
        yield
    except BaseException:
        for name in names:
            (out / name).unlink(missing_ok=True)
        raise
