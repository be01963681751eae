"""Translating with a CTranslate2 export: a `Generator` that needs no JAX device.

Its beam search is ours with `stopping="early"` and `renormalize`. The length penalty only ranks
the finished outputs, so we apply ours to what it returns.
"""

import collections
import functools
import itertools
import json
import logging
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from t5x_lite import config as configs
from t5x_lite.artifact import Artifact
from t5x_lite.data.store import chunks
from t5x_lite.decoding.decode_loop import Outputs
from t5x_lite.errors import UserError
from t5x_lite.inference.decode_options import DecodeOptions
from t5x_lite.inference.export_runner import cores
from t5x_lite.inference.runner import Params, Runner, padded
from t5x_lite.interop import ctranslate2

log = logging.getLogger(__name__)
# The `decode` keys for which CTranslate2 has just one value.
NEAREST = {"stopping": "early", "renormalize": True, "vary_repeats": True}
Found = list[tuple[list[int], float]]  # Outputs with any end token, and their log-probabilities.


def _refuse_what_it_lacks(options: DecodeOptions, model: Artifact) -> None:
    assert model.vocab
    processors, beam = options.processors, options.uses_beam
    start = model.shape.start_token if options.start_token is None else options.start_token
    # A key, whether it is set in a way that CTranslate2 cannot follow, why, and a value that works.
    for key, asked, reason, remedy in [
        ("stopping", beam and options.stopping != "early", "stops a beam early", "early"),
        (
            "renormalize",
            beam and _bans(options) and not processors.renormalize,
            "always shares out the probability of banned tokens",
            "true",
        ),
        (
            "vary_repeats",
            options.temperature and not options.vary_repeats,
            "draws all samples from one stream, so repeated lines get different ones",
            "true",
        ),
        (
            "repetition_penalty",
            processors.repetition_penalty != 1 and (beam or start == model.vocab.eos_id),
            "has another rule in a beam, and for a model that starts from its end token",
            "1",
        ),
        (
            "banned",
            any(ids[1:] and ids[0] == start for ids in processors.banned),
            "bans no sequence that begins with the start token",
            "",
        ),
        (
            "end_tokens",
            set(options.end_tokens) - {model.vocab.eos_id},
            "is given one end token",
            "",
        ),
        ("banned_first", processors.banned_first, "has no such rule", ""),
        ("no_source_ngram", processors.no_source_ngram, "has no such rule", "0"),
    ]:
        if asked:
            raise UserError(
                f"A CTranslate2 export cannot follow this decode.{key}: CTranslate2 {reason}. "
                f"Give --config.decode.{key}={remedy}, or use the model without this export."
            )


def _bans(options: DecodeOptions) -> bool:
    return bool(
        options.processors.banned
        or options.processors.min_length
        or options.processors.no_repeat_ngram
    )


def output_start(options: DecodeOptions, model: Artifact) -> list[int]:
    """Returns the decoder's start token, followed by any forced first token."""
    start = model.shape.start_token if options.start_token is None else options.start_token
    first = options.processors.first_token
    return [start] if first is None else [start, first]


def positions_needed(options: DecodeOptions) -> int:
    return max(options.max_source_length, options.max_output_length(options.max_source_length))


def adapt(model: Artifact) -> DecodeOptions:
    """Gives a model that is to be exported its search, as CTranslate2 must be told it.

    Only our default stopping rule is replaced unasked, since no beam in CTranslate2 has it. A rule
    that the user or the model's generation config asked for is followed, or refused.
    """
    options = DecodeOptions.from_config(model.config)
    matters = {
        "stopping": options.uses_beam and "decode.stopping" in configs.chosen(model.config),
        "renormalize": options.uses_beam and _bans(options),
        "vary_repeats": bool(options.temperature),
    }
    if unlike := [x for x in NEAREST if matters[x] and model.config.decode[x] != NEAREST[x]]:
        own = " and ".join(f"decode.{key}={model.config.decode[key]}" for key in unlike)
        flags = " ".join(f"--config.decode.{key}={str(NEAREST[key]).lower()}" for key in unlike)
        raise UserError(
            f"CTranslate2 cannot search with {own}, as {model.name} does. To accept its nearest "
            f"search, which changes some outputs, add {flags}"
        )
    if options.uses_beam and options.stopping != "early":
        log.warning("The export's beam stops as decode.stopping=early, so some outputs may differ.")
    changes = {f"decode.{key}": value for key, value in NEAREST.items()}
    model.config = configs.override(model.config, changes | {"model.dtype": "float32"})
    options = DecodeOptions.from_config(model.config).fitted(model.shape)
    _refuse_what_it_lacks(options, model)
    return options


class CTranslate2Generator:
    """Implements `inference.generator.Generator`. Its weights are the export's, not `params`."""

    def __init__(self, model: Artifact) -> None:
        assert model.engine and model.vocab
        self._model, self._engine, self._eos = model, model.engine, model.vocab.eos_id
        ctranslate2.library()
        contents = model.engine.read_files()
        self._names = json.loads(contents[ctranslate2.TOKENS])
        self._ids = {name: token for token, name in enumerate(self._names)}
        # A batch a core is faster than all cores on each batch. The workers share the weights.
        self._workers = self._open(contents, cores())
        self._files = functools.cache(model.engine.read_files)  # Kept only if samples need them.

    def _open(self, contents: dict[str, bytes], workers: int) -> Any:
        # Without a start token of its own, it takes the first token of each output's prefix.
        config = json.loads(contents[ctranslate2.CONFIG]) | {"decoder_start_token": None}
        try:
            return ctranslate2.library().Translator(
                self._model.name,
                files=contents | {ctranslate2.CONFIG: json.dumps(config).encode()},
                compute_type=self._engine.quantization or "float32",
                inter_threads=workers,
                intra_threads=1,
                max_queued_batches=-1,
            )
        except (RuntimeError, ValueError) as error:
            raise UserError(
                f"CTranslate2 cannot open {self._model.name}: {error}\nUpgrade ctranslate2, or "
                "export the model again on this machine."
            ) from None

    def fit(self, options: DecodeOptions) -> DecodeOptions:
        options = options.fitted(self._model.shape)
        _refuse_what_it_lacks(options, self._model)
        if (stored := self._engine.positions) and positions_needed(options) > stored:
            raise UserError(
                f"{self._model.name} holds {stored} positions, and this search may need "
                f"{positions_needed(options)}. Lower decode.max_source_length, decode.extra_length "
                "or decode.max_length, or export the model again with these settings."
            )
        return options

    def _is_shortlisted(self, source: Sequence[int], options: DecodeOptions) -> bool:
        """Samples, and directions that the shortlist has not seen, get the whole vocabulary."""
        start, directions = output_start(options, self._model), self._engine.shortlisted
        return not options.temperature and any(x.covers(source, start) for x in directions)

    def _submit(
        self,
        workers: Any,
        sources: Sequence[Sequence[int]],
        max_length: int,
        options: DecodeOptions,
    ) -> Callable[[], list[Found]]:
        """Starts a batch. Calling the result waits for it."""
        processors, names = options.processors, self._names
        start, *_ = prefix = output_start(options, self._model)
        ending = [] if processors.last_token is None else [processors.last_token]
        free = max_length - len(ending)  # It cannot force a last token, so we add it.
        if not free:
            return lambda: [[(ending, 0.0)] for _ in sources]
        banned = [*processors.banned, *([(start,)] if processors.no_repeat_ngram == 1 else [])]
        # Its penalty is a power of the length, and with a power of 0 it stops by another rule.
        power = options.alpha if options.length_penalty is None else options.length_penalty
        power = power or 1e-6
        arguments = {
            "beam_size": options.beam_size if options.uses_beam else 1,
            "num_hypotheses": options.width,
            "length_penalty": power,
            "max_input_length": 0,
            "use_vmap": all(self._is_shortlisted(ids, options) for ids in sources),
            "max_decoding_length": free,
            "min_decoding_length": min(processors.min_length, free),
            "no_repeat_ngram_size": processors.no_repeat_ngram,
            "repetition_penalty": processors.repetition_penalty,
            "suppress_sequences": [[names[token] for token in ids] for ids in banned],
        }
        if options.temperature and options.top_k != 1 and options.top_p:
            arguments |= {
                "sampling_temperature": max(options.temperature, 1e-30),
                "sampling_topk": min(options.top_k, len(names)),
                "sampling_topp": options.top_p,
            }
        elif not options.uses_beam:
            arguments["num_hypotheses"] = 1
        promised = workers.translate_batch(
            [[names[token] for token in ids] for ids in sources],
            [[names[token] for token in prefix]] * len(sources),
            asynchronous=True,
            return_scores=True,
            return_end_token=True,
            **arguments,
        )

        def read(result: Any) -> Found:
            found = []
            for tokens, score in zip(result.hypotheses, result.scores, strict=True):
                ids = [self._ids[name] for name in tokens]
                found.append((ids + ending * (ids[-1] != self._eos), score * len(ids) ** power))
            return found

        return lambda: [read(each.result()) for each in promised]

    def _ranked(self, found: Found, options: DecodeOptions) -> Outputs:
        lengths = np.array([len(ids) for ids, _ in found], float)
        power = options.length_penalty
        penalties = ((5 + lengths) / 6) ** options.alpha if power is None else lengths**power
        scores = np.array([score for _, score in found]) / penalties
        best = np.resize(np.argsort(-scores, kind="stable"), options.n_best)
        outputs = [found[at][0] for at in best]
        outputs = [ids[:-1] if ids[-1] == self._eos else ids for ids in outputs]
        tokens = padded(outputs, (len(outputs), int(lengths.max())))
        return Outputs(tokens, np.array(list(map(len, outputs))), scores[best])  # type: ignore[arg-type]

    def __call__(
        self,
        runner: Runner,
        params: Params,
        sources: Sequence[Sequence[int]],
        options: DecodeOptions,
        lines: Sequence[int],
    ) -> Iterator[tuple[int, Outputs]]:
        workers, count = self._workers, cores()
        size = min(runner.rows, -(-len(sources) // count))
        if options.temperature and sources:
            # A worker reads the seed once, and which of several gets a batch is left to chance.
            seed = zlib.crc32(np.int64(lines[0]).tobytes(), options.seed) % 2**31
            ctranslate2.library().set_random_seed(seed)
            workers, count, size = self._open(self._files(), 1), 1, runner.rows
        limits = [options.max_output_length(len(ids)) for ids in sources]
        order = sorted(range(len(sources)), key=lambda at: -len(sources[at]))
        # Redoing long samples, as below, would favour short ones: so they go by their lengths.
        groups = itertools.groupby(order, lambda at: limits[at] if options.temperature else 0)
        waiting = collections.deque(rows for _, group in groups for rows in chunks(group, size))
        running: collections.deque[Any] = collections.deque()
        while waiting or running:
            while waiting and len(running) < 2 * count:
                runner.poll()
                rows = waiting.popleft()
                batch = [sources[at] for at in rows]
                running.append((rows, self._submit(workers, batch, limits[rows[0]], options)))
            rows, wait = running.popleft()
            # A batch has one limit, its longest source's. A search that reached its own is redone.
            again = collections.defaultdict(list)
            for at, found in zip(rows, wait(), strict=True):
                if limits[at] < limits[rows[0]] and max(len(ids) for ids, _ in found) >= limits[at]:
                    again[limits[at]].append(at)
                else:
                    yield at, self._ranked(found, options)
            waiting.extend(again.values())
