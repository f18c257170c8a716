from typing import ClassVar

from scaling.model.presets import PRESETS
from tests.scaling.families import Family


class TestGpt2(Family):
    model: ClassVar = PRESETS["gpt2"]


class TestLlama(Family):
    model: ClassVar = PRESETS["llama"]


class TestPostNormWithSinusoids(Family):
    model: ClassVar = {
        "norm": "layer",
        "norm_position": "after",
        "activation": "relu",
        "positions": "sinusoidal",
    }


class TestRelativePositions(Family):
    model: ClassVar = PRESETS["t5"] | {"architecture": "decoder"}
