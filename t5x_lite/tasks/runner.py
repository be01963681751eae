"""Running a model without training it: batches of a few fixed shapes, on every device."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from t5x_lite import sharding
from t5x_lite.data.store import chunks


class Runner:
    """Every host makes the same calls with the same batches, and gets the whole results."""

    def __init__(self, mesh: Mesh, batch_size: int, poll: Callable[[], Any] = lambda: None) -> None:
        """`poll` is called before each batch, and may raise to stop the work."""
        self.mesh, self._poll = mesh, poll
        self.rows = self._round(batch_size)
        self._compiled: dict[Any, Any] = {}
        self._warming = False

    def _round(self, rows: int) -> int:
        shards = sharding.row_shards(self.mesh)
        return -(-rows // shards) * shards

    @property
    def row_counts(self) -> list[int]:
        """The sizes of the batches that `buckets` makes."""
        return sorted({min(self._round(rows), self.rows) for rows in (1, 4, 16, self.rows)})

    @staticmethod
    def lengths(max_length: int) -> list[int]:
        """The lengths of the batches that `buckets` makes."""
        return [2**power for power in range(4, 20) if 2**power < max_length] + [max_length]

    def buckets(
        self, lengths: Sequence[int], max_length: int
    ) -> Iterator[tuple[list[int], tuple[int, int]]]:
        """Indices of examples of similar length, and the [rows, length] to pad them to."""
        if self._warming:
            for size in itertools.product(self.row_counts, self.lengths(max_length)):
                yield [], size
            return
        rows = next((count for count in self.row_counts if count >= len(lengths)), self.rows)
        sizes = self.lengths(max_length)
        if len(lengths) >= 32 * rows:  # So many batches repay compiling the sizes in between.
            sizes = sorted(sizes + [size * 3 // 2 for size in sizes if size * 3 // 2 < max_length])
        for indices in chunks(sorted(range(len(lengths)), key=lambda at: -lengths[at]), rows):
            length = next(size for size in sizes if size >= lengths[indices[0]])
            yield indices, (rows, length)

    def warm_up(self, work: Callable[[], Any]) -> None:
        """Runs `work` with one empty bucket of every shape, so that it never compiles again."""
        self._warming = True
        try:
            work()
        finally:
            self._warming = False

    def jit(self, function: Callable[..., Any], static: int = 0) -> Any:
        if function not in self._compiled:
            self._compiled[function] = sharding.jit(
                function,
                self.mesh,
                out_shardings=sharding.replicated(self.mesh),
                static_argnums=tuple(range(2, 2 + static)),
            )
        return self._compiled[function]

    def __call__(self, function: Callable[..., Any], params: Any, batch: Any, *static: Any) -> Any:
        """`function(params, batch, *static)`, from NumPy to NumPy."""
        self._poll()
        layout = sharding.batch_sharding(self.mesh)
        batch = jax.tree.map(lambda x: sharding.place(x, layout), batch)
        return jax.tree.map(np.asarray, self.jit(function, len(static))(params, batch, *static))


def padded(sequences: Sequence[Sequence[int]], size: tuple[int, int]) -> np.ndarray:
    array = np.zeros(size, np.int32)
    for row, sequence in zip(array, sequences, strict=False):
        row[: len(sequence)] = sequence
    return array


def one_per_row(tokens: Sequence[Sequence[int]], size: tuple[int, int]) -> dict[str, np.ndarray]:
    """A model's inputs with one example a row."""
    segments = padded([[1] * len(row) for row in tokens], size)
    positions = np.broadcast_to(np.arange(size[1], dtype=np.int32), size)
    return {"tokens": padded(tokens, size), "segments": segments, "positions": positions}
