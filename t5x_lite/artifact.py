"""A stored model, described in the same way for every file format."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from t5x_lite.config import Config
from t5x_lite.config.shape import Shape
from t5x_lite.errors import UserError
from t5x_lite.vocab import Vocab

# Parameters with one entry a token. They are padded in a run and nowhere else.
VOCAB_TABLES = ("tokens/embedding", "logits/embedding", "masked_lm/vocab_bias", "vocab_bias")


class Weights(NamedTuple):
    arrays: dict[str, np.ndarray]  # By our names, such as `encoder_0/mlp/up/kernel`.
    ignored: tuple[str, ...] = ()  # The file's names of the tensors that we do not use.


class Engine(NamedTuple):
    """The files and settings that an export for another library has in place of weights."""

    name: str  # CTranslate2 or ONNX.
    read_files: Callable[[], dict[str, bytes]]
    quantization: str | None
    positions: int | None = None  # The length of its table of sinusoids, if it has one.
    shortlisted: Sequence[Any] = ()  # The directions that its shortlist covers, if it has one.
    fixed: Mapping[str, Any] = {}  # The config keys that are built into its files.
    published: bool = False  # Whether it was made from a published model, and reads text as that.


@dataclass
class Artifact:
    """A stored model. Its vocabulary and weights are read only when they are asked for."""

    name: str
    config: Config  # Its task, and the settings to run it with.
    shape: Shape
    labels: tuple[str, ...] = ()  # A classifier's labels, in the order of its logits.
    read_vocab: Callable[[], Vocab | None] = field(default=lambda: None)
    read_weights: Callable[[], Weights] | None = None  # None for a model yet to be initialised.
    version: str = "initial"  # Which of a run's weights these are.
    # Whether its run began without `data.eval`, and so holds out training data for good.
    # None for a run that has yet to begin.
    holds_out: bool | None = None
    engine: Engine | None = None

    @functools.cached_property
    def vocab(self) -> Vocab | None:
        return self.read_vocab()

    def refusal(self, what: str) -> UserError:
        """Returns the error for something that an export with an `engine` cannot do."""
        assert self.engine
        return UserError(
            f"{self.name} is an export for {self.engine.name}, which only predicts: it cannot "
            f"{what}. Use the model that it was exported from."
        )

    def preload(self) -> Weights | None:
        """Reads the weights now. The next call of `read_weights` reuses them."""
        if (read := self.read_weights) is None:
            return None
        held = [read()]
        self.read_weights = lambda: held.pop() if held else read()
        return held[0]
