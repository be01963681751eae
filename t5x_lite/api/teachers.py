"""Any MODEL, or an ensemble of them, as a teacher: it translates, classifies or embeds texts."""

import functools
import hashlib
import logging
import os
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from t5x_lite import config as configs
from t5x_lite import parts, tasks
from t5x_lite.api.model import Model, load
from t5x_lite.api.opening import join_ensemble, open_model
from t5x_lite.artifact import Artifact
from t5x_lite.data import label_names
from t5x_lite.data.schema import Schema
from t5x_lite.data.source import with_languages
from t5x_lite.data.teacher_outputs import Texts
from t5x_lite.errors import UserError
from t5x_lite.io import files
from t5x_lite.io.sources import specs
from t5x_lite.runs import loading
from t5x_lite.runs.distillation.taught_sources import as_text
from t5x_lite.runs.distillation.token_level import FrozenTeacher
from t5x_lite.runs.storage import checksums
from t5x_lite.tasks.classification import Classification
from t5x_lite.tasks.classification.soft_labels import logits_of
from t5x_lite.tasks.embedding.objective import normalize
from t5x_lite.tasks.task import Task
from t5x_lite.tasks.translation import Translation
from t5x_lite.text.documents import Truncated
from t5x_lite.training import parameters

log = logging.getLogger(__name__)
# The beginnings of the keys that can change a trained model's outputs.
_INFERENCE_KEYS = (
    *("task", "decode.", "embedding.", "model.dtype", "data.source_lang", "data.target_lang"),
    *("data.max_length", "data.overlong", "data.multi_label"),
)


def _fingerprint(model: Artifact) -> str:
    """Returns a hash of a model's weights and settings, wherever it lies."""
    if model.engine:
        content: Any = {
            k: hashlib.sha256(x).hexdigest() for k, x in model.engine.read_files().items()
        }
    else:
        assert model.read_weights
        content = checksums.of(model.read_weights().arrays)
    # A key that a later release adds must not change the hash.
    keys, values = configs.keys_of(model.config), configs.flatten(model.config)
    settings = {
        name: values[name]
        for name, key in keys.items()
        if name.startswith(_INFERENCE_KEYS) and values[name] != key.before
    }
    return files.fingerprint(content, settings, model.vocab and model.vocab.fingerprint())


class _Teacher:
    """The models that a key names. They go onto this host's devices only if there is work."""

    def __init__(self, student: configs.Config, key: str) -> None:
        self.key, self._student = key, student
        self.names = [name.strip() for name in specs.split(student[key])]
        self.name = f"{key}={student[key]}"
        try:
            self.stored = [loading.read(name) for name in self.names]
        except UserError as error:
            raise UserError(f"{key}: {error}") from None
        self.overrides: dict[str, Any] = {"eval.batch_size": student.eval.batch_size}
        if student.mesh.fsdp != 1 or student.mesh.model != 1:  # The teacher is larger still.
            self.overrides |= {"mesh.data": 1, "mesh.fsdp": -1}
        for model in self.stored:
            if model.vocab is None:
                raise UserError(f"{key}: {model.name} has no vocabulary, so it cannot read text.")
            for part, name in [
                ("task", model.config.task),
                ("model.architecture", model.shape.architecture),
            ]:
                if parts.is_outside(name) and name != student[part]:
                    raise UserError(
                        f"{key}: {model.name} needs the {part} {name!r}, and importing that runs "
                        f"its code. A run imports only its own {part}. To use this teacher, write "
                        "its outputs with `t5x-lite translate` or `predict`, and train on those."
                    )

    def _require(self, kind: type[Task], description: str) -> None:
        for model in self.stored:
            if not issubclass(tasks.find(model.config.task), kind):
                raise UserError(
                    f"{self.key} must be {description}, but {model.name} is a "
                    f"{model.config.task} model. Fine-tune it first, or name another."
                )

    def _open(self, name: str) -> Artifact:
        return open_model(name, None, self.overrides, trust_task=True)  # `__init__` has checked.

    @functools.cached_property
    def fingerprint(self) -> str:
        return files.fingerprint([_fingerprint(self._open(name)) for name in self.names])

    @property
    def batch_size(self) -> int:
        """Two batches run at once on a CPU, and in CTranslate2 one on each core."""
        streams = os.cpu_count() if self.stored[0].engine else jax.local_device_count()
        return self._student.eval.batch_size * max(streams or 1, 2)


class TranslationTeacher(_Teacher):
    """Translates in one direction. An ensemble's members must share a vocabulary."""

    def __init__(
        self, student: configs.Config, key: str, languages: Sequence[str], decode: Mapping[str, Any]
    ) -> None:
        super().__init__(student, key)
        self._require(Translation, "a translator")
        self.overrides |= {f"decode.{name}": value for name, value in decode.items()}
        self.overrides |= {"data.source_lang": languages[0], "data.target_lang": languages[1]}
        prefix_key = f"{key.partition('.')[0]}.prefix"
        prefix = student[prefix_key]
        if prefix is None:
            prefix, *_ = [self._own_prefix(x, tuple(languages), prefix_key) for x in self.stored]
        self.prefix = with_languages(prefix, languages)
        if len(self.names) > 1 and student[prefix_key] is not None:
            self.overrides["data.source_prefix"] = prefix

    def _own_prefix(self, model: Artifact, wanted: tuple[str, ...], prefix_key: str) -> str:
        """Returns the prefix that a model has learnt for a direction, and refuses a wrong one."""
        data, known = model.config.data, dict[tuple[str, ...], str]()
        for options in [specs.options(x)[1] for x in specs.split(data.train)] or [{}]:
            direction = options.get("from", data.source_lang), options.get("to", data.target_lang)
            if all(direction) and options.get("task") != "span_corruption":
                known[direction] = options.get("prefix", data.source_prefix)
        if wanted in known:
            return known[wanted]
        has_tags = getattr(model.vocab, "language_tags", None)
        if known and not has_tags:
            directions = ", ".join(" to ".join(direction) for direction in known)
            raise UserError(
                f"{self.key} must translate {wanted[0]} to {wanted[1]}, but {model.name} has "
                f"learnt {directions}. If it can, or only names the languages differently, say "
                f"what it is to read before each text with {prefix_key}, which may be empty."
            )
        if model.shape.architecture == "t5" and not data.source_prefix:
            raise UserError(
                f"{model.name} is a T5 model, which must be told its task. Add, for example, "
                f"--config.{prefix_key}='translate English to German: ', or an empty one."
            )
        return data.source_prefix

    @functools.cached_property
    def fingerprint(self) -> str:
        return files.fingerprint(super().fingerprint, self.prefix, self.overrides.get("seed"))

    @functools.cached_property
    def _model(self) -> Model:
        return load(self.names[0], None, self.overrides, True, self.names[1:])

    def __call__(self, texts: Sequence[Texts], numbers: Sequence[int]) -> list[str | None]:
        """The pass counts the outputs that are cut short, so this logs no warning for each."""
        model, task = self._model, self._model.task
        assert isinstance(task, Translation)
        translator, language = task.text_translator(), task.source_language
        try:
            requests = [translator.request(text, self.prefix, language) for text, _ in texts]
            outputs = translator(model.runner, model.params, requests, numbers)
        except UserError as error:
            raise UserError(f"{self.name}: {error}") from None
        return [None if isinstance(best.text, Truncated) else best.text for best, *_ in outputs]

    def cannot_read(self, student: Task, prefix: str) -> str:
        """Says why the teacher cannot be run on the student's own batches, if it cannot."""
        for model in self.stored:
            assert model.vocab
            if model.engine:
                return f"{model.name} is a CTranslate2 export, which gives no distribution"
            if model.vocab.fingerprint() != student.vocab.fingerprint():
                return f"the teacher has another vocabulary (vocab.path={model.name} shares it)"
            if model.shape.kind != student.shape.kind:
                return f"only one of the student and {model.name} has an encoder"
            if (
                model.shape.positions == "learned"
                and max(student.lengths) > model.shape.max_positions
            ):
                return f"{model.name} has only {model.shape.max_positions} positions"
        if prefix != self.prefix:
            return f"the teacher reads the prefix {self.prefix!r}, and the student {prefix!r}"
        return ""

    def frozen(self, mesh: Mesh) -> FrozenTeacher:
        """Puts the teacher onto the run's mesh, to be run inside the training step."""
        model = self._open(self.names[0])
        task = tasks.find(model.config.task)(
            configs.load(model.config), model, jax.default_backend()
        )
        params = parameters.create(task, mesh, complete=True)
        task, params = join_ensemble(task, params, mesh, self.names[1:], None, self.overrides, True)
        assert isinstance(task, Translation)
        return FrozenTeacher(task.token_logits, params)


class _EncoderTeacher(_Teacher):
    """Each member of an ensemble reads the texts with its own tokenizer."""

    @functools.cached_property
    def _models(self) -> list[Model]:
        return [Model(self._open(name)) for name in self.names]


class ClassificationTeacher(_EncoderTeacher):
    """Gives logits, or a regression's score. An ensemble averages probabilities."""

    def __init__(self, student: configs.Config, key: str) -> None:
        super().__init__(student, key)
        self._require(Classification, "a classifier")
        first, self._multi_label = self.stored[0], student.data.multi_label
        self.labels, self.width = first.labels, len(first.labels) or 1
        for model in self.stored:
            if sorted(map(label_names.key, model.labels)) != sorted(
                map(label_names.key, self.labels)
            ):
                raise UserError(f"{key}: {model.name} has other labels than {first.name}.")
            if model.config.data.multi_label != self._multi_label:
                raise UserError(
                    f"{model.name} has data.multi_label={not self._multi_label}, and a student "
                    "must have its teacher's value."
                )

    @functools.cached_property
    def fingerprint(self) -> str:
        return files.fingerprint(super().fingerprint, [model.labels for model in self.stored])

    def columns(self, labels: Sequence[str], schema: Schema) -> list[int]:
        """Returns the teacher's number for each of the student's labels."""
        if bool(labels) != bool(self.labels):
            raise UserError(
                f"{self.name} predicts {'classes' if self.labels else 'a score'}, and so must its "
                f"student: {'unset' if self.labels else 'set'} data.regression."
            )
        theirs, ours = ([label_names.key(x) for x in each] for each in (self.labels, labels))
        if label_names.is_unnamed(self.labels) and not label_names.is_unnamed(labels):
            # Only the user, or a GLUE task of two classes, can say what its outputs stand for.
            usual = schema.glue_task.labels if schema.glue_task and len(ours) == 2 else ()
            named = schema.labels or usual or map(str, range(len(theirs)))
            theirs = [label_names.key(name) for name in named]
        if len(ours) != len(self.labels) or sorted(ours) != sorted(theirs):
            raise UserError(
                f"{self.name} has the labels {label_names.listing(self.labels)}, and the student "
                f"has {label_names.listing(labels)}. List the teacher's in data.labels. If the "
                "data numbers its labels, list them in the order of the numbers. If the teacher "
                "does, list the data's names in the teacher's order."
            )
        return [theirs.index(name) for name in ours]

    def _outputs(self, model: Model, instances: list[dict[str, Any]]) -> np.ndarray:
        predictions = model.predict(instances)
        if not self.labels:
            return np.array([[prediction["score"]] for prediction in predictions])
        keys = [label_names.key(label) for label in model.labels]
        order = [keys.index(label_names.key(label)) for label in self.labels]
        return np.array([list(x["probabilities"].values()) for x in predictions])[:, order]

    def __call__(self, texts: Sequence[Texts], numbers: Sequence[int]) -> list[str | None]:
        instances = [{"text": text, "text_pair": pair} for text, pair in texts]
        outputs = np.mean([self._outputs(model, instances) for model in self._models], axis=0)
        return list(map(as_text, logits_of(outputs, self._multi_label) if self.labels else outputs))


class EmbeddingTeacher(_EncoderTeacher):
    """Gives vectors of the length 1. An ensemble joins them, which averages their cosines."""

    def __init__(self, student: configs.Config, key: str) -> None:
        super().__init__(student, key)
        if not all("embedding" in model.config for model in self.stored):
            self.overrides["task"] = "embedding"  # Any encoder's hidden states can be pooled.
        models = [self._open(name) for name in self.names]
        self.width = sum(
            min(x.config.embedding.truncate_dim or x.shape.hidden_size, x.shape.hidden_size)
            for x in models
        )

    def __call__(self, texts: Sequence[Texts], numbers: Sequence[int]) -> list[str | None]:
        vectors = [normalize(model.embed([text for text, _ in texts])) for model in self._models]
        return list(map(as_text, normalize(np.concatenate(vectors, axis=1))))
