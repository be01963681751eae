"""Scores how well each query retrieves its own document among all the documents of a set."""

import numpy as np
import scipy  # It imports a submodule only when that is used.

_BLOCK = 2**24  # Similarities in memory at a time.
_NORM_ORDERS = {"euclidean": 2, "manhattan": 1}  # A distance is negated to give a similarity.


def paired(first: np.ndarray, second: np.ndarray, similarity: str) -> np.ndarray:
    """Returns the similarity of corresponding rows. For cosines they must be unit vectors."""
    if similarity in _NORM_ORDERS:
        return -np.linalg.norm(first - second, _NORM_ORDERS[similarity], axis=-1)
    return (first * second).sum(-1)


def _all_pairs(first: np.ndarray, second: np.ndarray, similarity: str) -> np.ndarray:
    if similarity in _NORM_ORDERS:
        return -scipy.spatial.distance.cdist(first, second, "minkowski", p=_NORM_ORDERS[similarity])
    return first @ second.T


def ranks(
    queries: np.ndarray, candidates: np.ndarray, right: np.ndarray, similarity: str = "dot"
) -> np.ndarray:
    """Returns the rank, from 1, of each query's `right` candidate. Ties count against it."""
    found, step = [], max(_BLOCK // len(candidates), 1)
    for start in range(0, len(queries), step):
        similarities = _all_pairs(queries[start : start + step], candidates, similarity)
        own = np.take_along_axis(similarities, right[start : start + step, None], axis=1)
        found.append((~(similarities < own)).sum(axis=1))
    return np.concatenate(found)


def scores(ranks: np.ndarray) -> dict[str, float]:
    """Returns the mean reciprocal rank and the top-1 accuracy, from 0 to 100."""
    return {"mrr": 100 * float(np.mean(1 / ranks)), "accuracy": 100 * float(np.mean(ranks == 1))}
