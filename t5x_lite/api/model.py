"""A trained model, ready to use."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np

from t5x_lite import config as configs
from t5x_lite import tasks
from t5x_lite.api import languages
from t5x_lite.api.engines import open_export
from t5x_lite.api.opening import Overrides, for_prediction, join_ensemble, open_model
from t5x_lite.artifact import Artifact
from t5x_lite.config.shape import DECODER
from t5x_lite.errors import UserError
from t5x_lite.inference import ids, tracing
from t5x_lite.inference.decode_options import (
    cuts_long_texts,
    with_replacements_unset,
)
from t5x_lite.inference.runner import Params, Runner
from t5x_lite.inference.translator import warn_of_truncated
from t5x_lite.io import files
from t5x_lite.runtime import process
from t5x_lite.runtime.logs import root_left_alone
from t5x_lite.tasks.language_model import LanguageModel
from t5x_lite.tasks.task import Task, instance_text
from t5x_lite.tasks.translation import Translation, as_written
from t5x_lite.text.documents import Hypothesis
from t5x_lite.training import parameters

T = TypeVar("T")


def _texts(lines: Iterable[str], method: str) -> list[str]:
    if isinstance(lines, str):
        raise UserError(f"{method} takes a list of lines, not one string.")
    texts = list(lines)
    for at, text in enumerate(texts):
        if not isinstance(text, str):
            raise UserError(f"{method} takes text, but item {at} is {text!r:.60}.")
    return list(map(as_written, texts))


def _by_line(read: Callable[[Any], T], lines: Sequence[Any], numbers: Sequence[int]) -> list[T]:
    """Returns what `read` makes of each line. An error names its line."""
    found = []
    for number, line in zip(numbers, lines, strict=True):
        try:
            found.append(read(line))
        except UserError as error:
            raise UserError(f"Line {number + 1}: {error}") from None
    return found


def _best(outputs: list[list[Hypothesis]], n_best: int | None, numbers: Sequence[int]) -> list[Any]:
    warn_of_truncated(texts := [best.text for best, *_ in outputs], numbers)
    return outputs if n_best else texts


class Model:
    """What `load` returns. Its `module`, `params` and `vocab` are there for experiments.

    A CTranslate2 or ONNX export has no `params`, and opens no device.
    """

    def __init__(self, artifact: Artifact) -> None:
        artifact.config = for_prediction(artifact)
        self.config, self.labels = configs.load(artifact.config), artifact.labels
        self.task: Task
        self.params: Params
        self.runner: Any  # A `Runner`, or what stands for one in such an export.
        if artifact.engine:
            self.task, self.runner = open_export(artifact)
            self.config, self.params = self.task.config, {}
        else:
            mesh = process.start(self.config, alone=True)
            self.task = tasks.find(self.config.task)(self.config, artifact, jax.default_backend())
            self.params = parameters.create(self.task, mesh, complete=True)
            self.runner = Runner(mesh, self.config.eval.batch_size)
        self.module, self.vocab = self.task.module, artifact.vocab

    def parse(self, instances: Sequence[Any]) -> list[Any]:
        """Checks and tokenises instances, which is the first half of `predict`."""
        if not isinstance(instances, list | tuple):
            raise UserError(f"The instances must be a list, not {instances!r:.60}.")
        parsed = []
        for index, instance in enumerate(instances):
            try:
                parsed.append(self.task.parse(ids.without_id(instance)))
            except UserError as error:
                raise UserError(f"Instance {index}: {error}") from None
        return parsed

    def predict(self, instances: Sequence[Any]) -> list[Any]:
        """Returns one JSON value for each instance."""
        predictions = self.task.predict(self.runner, self.params, self.parse(instances))
        return ids.with_ids(instances, predictions)

    def embed(self, texts: Iterable[str]) -> np.ndarray:
        """Returns an embedding model's vectors, as float32 of [texts, width]."""
        if not hasattr(self.task, "embed"):
            raise UserError(
                f"This is a {self.config.task} model. To pool any encoder's hidden states, load it "
                'with overrides={"task": "embedding"}.'
            )
        if isinstance(texts, str):
            raise UserError("embed takes a list of texts, not one string.")
        return self.task.embed(self.runner, self.params, self.parse(list(texts)))

    def trace(
        self, text: str | Sequence[str], other: str | Sequence[str] | None = None
    ) -> dict[str, Any]:
        """Returns the `tokens`, the `logits`, and the hidden states and attention weights by path.

        `other` is the second text of a pair, or a translator's target: by default its own output.
        With a list of texts, each array has a row for each, padded on the right.
        """
        if self.task.model.engine:
            raise self.task.model.refusal("be traced")
        single = isinstance(text, str)
        texts = _texts([text] if isinstance(text, str) else text, "trace")
        others: Sequence[str | None] = [None] * len(texts)
        if other is not None:
            others = _texts([other] if isinstance(other, str) else other, "trace")
        elif isinstance(self.task, Translation):
            others = self.translate(texts)
        if not texts or len(others) != len(texts):
            raise UserError("trace takes one or more texts, and as many others or none.")
        read = str if isinstance(self.task, LanguageModel) else instance_text  # It keeps spaces.
        examples = [
            self.task.trace_inputs(read(a), b and read(b))
            for a, b in zip(texts, others, strict=True)
        ]
        sides, found = list(zip(*examples, strict=True)), {}
        for name, side in zip(("tokens", "target_tokens"), sides, strict=False):
            pieces = [list(map(self.task.vocab.piece, row["tokens"][0])) for row in side]
            found[name] = pieces[0] if single else pieces
        inputs = map(tracing.stacked, sides)
        arrays = tracing.trace(self.task.apply, self.task.shape, self.params, *inputs)
        return found | {name: x[0] if single else x for name, x in arrays.items()}

    def _translation(
        self, method: str, source_lang: str, target_lang: str, prefix: str | None
    ) -> Translation:
        """Returns the task for these languages, or for the model's own where one is empty."""
        if not isinstance(self.task, Translation):
            own = "generate" if isinstance(self.task, LanguageModel) else "predict"
            raise UserError(f"This is a {self.config.task} model: use {own}, not {method}.")
        if source_lang or target_lang:
            languages.check(self.task, self.config, source_lang, target_lang, prefix)
        return self.task.for_languages(source_lang, target_lang)

    def translate(
        self,
        lines: Iterable[str],
        prefix: str | None = None,
        n_best: int | None = None,
        *,
        source_lang: str = "",
        target_lang: str = "",
        **decode: Any,
    ) -> list[Any]:
        """Returns a string for each line, or with `n_best` that many `(text, score)` pairs.

        A translator's text may be a whole document. An output that lacks something, because it
        reached the length cap or `data.overlong=cut` cut its source, is a `Truncated` string.

        `source_lang` and `target_lang` are for a model that knows several languages.
        `decode` takes the config's `decode` keys, such as `beam_size`, and `seed`. For
        `vary_repeats`, `first_line` is how many lines of the same text came before these.
        Lines that do not follow each other have `line_numbers` instead, from 0.
        """
        task = self._translation("translate", source_lang, target_lang, prefix)
        texts = _texts(lines, "translate")
        config, numbers = self._with_decode_keys(decode, len(texts))
        translator = task.text_translator(config, 1 if n_best is None else n_best)
        prefix, language = task.prefix(prefix), task.source_language
        requests = _by_line(lambda x: translator.request(x, prefix, language), texts, numbers)
        return _best(translator(self.runner, self.params, requests, numbers), n_best, numbers)

    def generate(
        self, prompts: Iterable[Any], n_best: int | None = None, **decode: Any
    ) -> list[Any]:
        """Returns a language model's continuation of each prompt, without the prompt.

        A prompt is a text, or a list of messages that each have a `role` and a `content`. With
        `chat=True`, a text is a user's message. The rest is as in `translate`.
        """
        if not isinstance(task := self.task, LanguageModel):
            remedy = "use predict, not generate"
            if task.shape.kind == DECODER:
                remedy = "to continue prompts with it, set task=language_model"
            raise UserError(f"This is a {self.config.task} model: {remedy}.")
        if isinstance(prompts, str | dict):
            raise UserError("generate takes a list of prompts, not one prompt.")
        prompts = list(prompts)
        config, numbers = self._with_decode_keys(decode, len(prompts))
        completer = task.completer(config, 1 if n_best is None else n_best)
        chats = config.decode.chat
        encoded = _by_line(lambda x: completer.fit(task.prompt(x, chats)), prompts, numbers)
        return _best(completer(self.runner, self.params, encoded, numbers), n_best, numbers)

    def _with_decode_keys(
        self, decode: dict[str, Any], lines: int
    ) -> tuple[configs.Config, Sequence[int]]:
        """Returns the config under a call's keywords, and the number of each of its lines."""
        first = decode.pop("first_line", 0)
        numbers = decode.pop("line_numbers", ()) or range(first, first + lines)
        changes = {key if key == "seed" else f"decode.{key}": x for key, x in decode.items()}
        changes = with_replacements_unset(changes, configs.overrides_of(self.config))
        return configs.override(self.config, changes), numbers

    def score(
        self,
        sources: Iterable[str],
        targets: Iterable[str],
        prefix: str | None = None,
        per_token: bool = False,
        *,
        source_lang: str = "",
        target_lang: str = "",
    ) -> list[Any]:
        """Returns `(log_probability, tokens)` of each whole target, given its whole source.

        With `per_token`, each is a list of its tokens' log-probabilities, with their `ids`.
        For a language model a source is a prompt, and a target its continuation.
        """
        task, sources, targets = self.task, _texts(sources, "score"), _texts(targets, "score")
        if len(sources) != len(targets):
            raise UserError(f"There are {len(sources)} sources but {len(targets)} targets.")
        if isinstance(task, LanguageModel) and not (source_lang or target_lang):
            inputs = [task.prompt((prefix or "") + text, task.chats).ids for text in sources]
            outputs, options = task.vocab.encode_inputs(targets), task.completer().options
        else:
            task = self._translation("score", source_lang, target_lang, prefix)
            if task.model.engine:
                raise task.model.refusal("score given targets")
            inputs = task.encode_requests(list(map(files.clean, sources)), prefix)
            outputs = task.vocab.encode_targets(list(map(files.clean, targets)), special=True)
            options = task.text_translator().options
        pairs, cut = list(zip(inputs, outputs, strict=True)), cuts_long_texts(self.config)
        scores = task.scorer(self.runner, self.params, pairs, options, cut)
        return scores if per_token else [score.total() for score in scores]


@root_left_alone()
def load(
    model: files.PathLike,
    checkpoint: str | None = None,
    overrides: Overrides = (),
    trust_task: bool = False,
    ensemble: Sequence[files.PathLike] = (),
) -> Model:
    """Loads a MODEL onto this host's devices. `overrides` is such as `{"model.dtype": ...}`.

    `ensemble` lists further translators with its vocabulary. Their probabilities are averaged.
    """
    opening = checkpoint, configs.as_mapping(overrides), trust_task
    artifact = open_model(model, *opening)
    if artifact.engine:
        if ensemble:
            raise artifact.refusal("join an ensemble")
        return Model(artifact)
    found = Model(artifact)
    found.task, found.params = join_ensemble(
        found.task, found.params, found.runner.mesh, ensemble, *opening
    )
    found.module = found.task.module
    return found
