"""Scores from 0 to 100 (correlations from -100)."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import sacrebleu

LOWER_IS_BETTER = ("loss", "perplexity")
logging.getLogger("sacrebleu").setLevel(logging.ERROR)


def translation_scores(
    hypotheses: Sequence[str], references: Sequence[Sequence[str]], tokenize: str = "13a"
) -> dict[str, Any]:
    """sacrebleu's scores. `references` holds one list of lines for each reference."""
    cased = sacrebleu.BLEU(tokenize=tokenize)
    uncased = sacrebleu.BLEU(tokenize=tokenize, lowercase=True)
    return {
        "bleu": cased.corpus_score(hypotheses, references).score,
        "bleu_uncased": uncased.corpus_score(hypotheses, references).score,
        "chrf": sacrebleu.CHRF().corpus_score(hypotheses, references).score,
        "signature": str(cased.get_signature()),
    }


def accuracy(predicted: np.ndarray, true: np.ndarray) -> float:
    return 100 * float(np.mean(predicted == true))


def f1(predicted: np.ndarray, true: np.ndarray) -> float:
    """Of class 1."""
    hits = np.sum((predicted == 1) & (true == 1))
    return 200 * float(hits / max(np.sum(predicted == 1) + np.sum(true == 1), 1))


def matthews(predicted: np.ndarray, true: np.ndarray) -> float:
    """The correlation of the one-hot labels. 0 where either side is constant."""
    classes = np.union1d(predicted, true)
    x, y = (side[:, None] == classes for side in (predicted, true))
    x, y = x - x.mean(axis=0), y - y.mean(axis=0)
    scale = np.sqrt(np.sum(x * x) * np.sum(y * y))
    return 100 * float(np.sum(x * y) / scale) if scale else 0.0


def pearson(predicted: np.ndarray, true: np.ndarray) -> float:
    """0 where either side is constant."""
    if np.ptp(predicted) == 0 or np.ptp(true) == 0:
        return 0.0
    return 100 * float(np.corrcoef(predicted, true)[0, 1])


def spearman(predicted: np.ndarray, true: np.ndarray) -> float:
    from scipy.stats import rankdata  # Slow to import.

    return pearson(rankdata(predicted), rankdata(true))


LABEL_METRICS: dict[str, Callable[[np.ndarray, np.ndarray], float]] = {
    "accuracy": accuracy,
    "f1": f1,
    "matthews": matthews,
    "pearson": pearson,
    "spearman": spearman,
}
