"""Reads a Llama-family model's safetensors files into the decoder's weights."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import safetensors
from jaxtyping import Float

from scaling.errors import UserError
from scaling.model.config import ModelConfig
from scaling.model.huggingface import WEIGHT_NAMES
from scaling.model.language_model import Arrays, decoder_shapes

DTYPES = {"F32": np.float32, "F16": np.float16, "BF16": jnp.bfloat16}
EMBEDDING, HEAD = WEIGHT_NAMES["embed/embedding"], WEIGHT_NAMES["head/kernel"]
DERIVED = "rotary_emb.inv_freq"  # older files hold what follows from rope_theta


class Stored(NamedTuple):
    file: Path
    shape: tuple[int, ...]
    dtype: str


class StoredWeights:
    """Checks the files' headers against the config at once, and reads the tensors only when asked."""

    def __init__(self, files: Sequence[Path], config: ModelConfig, name: str) -> None:
        self._config, self._name, self._shapes = config, name, decoder_shapes(config)
        self._stored: dict[str, Stored] = {}
        for file in files:
            for tensor, stored in _header(file).items():
                if tensor in self._stored:
                    raise UserError(f"{name} has the tensor {tensor} in two files.")
                if not tensor.endswith(DERIVED):
                    self._stored[tensor] = stored
        self._require_fit()

    def read(self) -> Arrays:
        self._require_one_tied_matrix()
        return {weight: self._weight(weight) for weight in self._shapes}

    def _tensors_of(self, weight: str) -> list[str]:
        layers = self._config.depth if weight.startswith("blocks/") else 1
        return [WEIGHT_NAMES[weight].format(layer=layer) for layer in range(layers)]

    def _weight(self, weight: str) -> Float[np.ndarray, "..."]:
        """Filled a layer at a time, so that only one tensor is ever in memory twice."""
        tensors = self._tensors_of(weight)
        dtype, *others = {self._stored[tensor].dtype for tensor in tensors}
        array = np.empty(self._shapes[weight], DTYPES["F32" if others else dtype])
        for layer, tensor in zip(array if weight.startswith("blocks/") else [array], tensors, strict=True):
            layer[...] = self._tensor(tensor).T if weight.endswith("/kernel") else self._tensor(tensor)
        return array

    def _tensor(self, tensor: str) -> Float[np.ndarray, "..."]:
        with _opened(self._stored[tensor].file) as file:
            return file.get_tensor(tensor)

    def _expected(self) -> dict[str, tuple[int, ...]]:
        expected = {}
        for weight, shape in self._shapes.items():
            shape = shape[1:] if weight.startswith("blocks/") else shape
            shape = shape[::-1] if weight.endswith("/kernel") else shape
            expected |= dict.fromkeys(self._tensors_of(weight), shape)
        if self._config.tie_embeddings and HEAD in self._stored:
            expected[HEAD] = expected[EMBEDDING]
        return expected

    def _require_fit(self) -> None:
        expected, stored = self._expected(), self._stored
        faults = {
            "quantized, or of an unsupported type": [
                f"{tensor} ({found.dtype})" for tensor, found in stored.items() if found.dtype not in DTYPES
            ],
            "missing": sorted(expected.keys() - stored.keys()),
            "unexpected": sorted(stored.keys() - expected.keys()),
            "of the wrong shape": [
                f"{tensor} {stored[tensor].shape} for {shape}"
                for tensor, shape in expected.items()
                if tensor in stored and stored[tensor].shape != shape
            ],
        }
        if found := [f"{fault}: {_some(tensors)}" for fault, tensors in faults.items() if tensors]:
            raise UserError(f"The tensors of {self._name} do not fit its config.json; {'; '.join(found)}.")

    def _require_one_tied_matrix(self) -> None:
        stored_twice = self._config.tie_embeddings and HEAD in self._stored
        if stored_twice and not np.array_equal(self._tensor(HEAD), self._tensor(EMBEDDING)):
            raise UserError(f"{self._name} has tie_word_embeddings, but its {HEAD} is not its {EMBEDDING}.")


def _header(path: Path) -> dict[str, Stored]:
    with _opened(path) as file:
        views = {tensor: file.get_slice(tensor) for tensor in file.offset_keys()}
        return {name: Stored(path, tuple(view.get_shape()), view.get_dtype()) for name, view in views.items()}


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            yield file
    except safetensors.SafetensorError as error:
        raise UserError(f"{path} is damaged, or was not fully downloaded: {error}") from error


def _some(names: list[str], shown: int = 3) -> str:
    return ", ".join(names[:shown]) + (f" and {len(names) - shown} more" if len(names) > shown else "")
