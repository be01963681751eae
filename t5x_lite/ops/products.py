"""Matrix products, and the hints that XLA's CPU backend needs to do them well.

Left alone, that backend fuses whole chains of element-wise work into each of their users, and into
the strided transposes of the backward pass. A step then takes twice as long.
"""

import functools
from typing import TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from t5x_lite import sharding

T = TypeVar("T")


def materialise(x: T) -> T:
    """On a CPU, computes `x` (and its gradient) once, into memory. Elsewhere fusion is right."""
    return jax.lax.optimization_barrier(x) if sharding.on_cpu() else x


def einsum(spec: str, a: Array, b: Array, dtype: jnp.dtype | None = None) -> Array:
    """Accumulates in float32 and returns `dtype`, by default that of `a`."""
    dtype = dtype or a.dtype
    # A TPU or GPU would round float32 inputs unasked. A CPU multiplies bfloat16 fast only
    # into float32.
    asked = jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
    precision = (asked or "highest") if a.dtype == jnp.float32 else "default"
    result = jnp.float32 if sharding.on_cpu() else dtype
    return jnp.einsum(spec, a, b, precision=precision, preferred_element_type=result).astype(dtype)


def _rounded(x: Array) -> Array:
    """Honours `jax.default_matmul_precision("bfloat16")`, which XLA ignores on a CPU."""
    asked = jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
    return materialise(x.astype(jnp.bfloat16)) if asked == "bfloat16" else x


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def _cpu_linear(x: Array, matrix: Array, layout: str, dtype: jnp.dtype) -> Array:
    if layout == "oi" and len(x) <= 32:  # The second operand is repacked: make it the small one.
        return materialise(einsum("oi,ni->on", matrix, x, dtype)).T
    return einsum(f"ni,{layout}->no", x, matrix, dtype)


def _forward(x: Array, matrix: Array, layout: str, dtype: jnp.dtype) -> tuple[Array, tuple]:
    kept = _rounded(materialise(x)), _rounded(matrix)
    return _cpu_linear(*kept, layout, dtype), (*kept, jnp.zeros((), x.dtype))


def _backward(layout: str, dtype: jnp.dtype, saved: tuple, dy: Array) -> tuple[Array, Array]:
    """Unlike autodiff's, these products transpose no large activation."""
    x, matrix, like = saved
    wide = dy.shape[1] >= 4 * x.shape[1]
    if not wide:  # Merging attention's heads is slow if it is fused with rounding.
        dy = materialise(dy.astype(like.dtype))
    if wide or x.dtype != like.dtype:
        dy = materialise(dy.astype(x.dtype))
    if x.dtype == jnp.bfloat16:  # XLA goes back to float32 unless the rows really are copied.
        columns = materialise(x.T.reshape(-1)).reshape(x.T.shape)
        gradient = einsum("in,no->io", columns, dy, like.dtype)
    elif wide:  # The copy is cheap, and the product up to twice as fast.
        gradient = einsum("in,no->io", materialise(x.T), dy)
    else:
        gradient = einsum("ni,no->io", x, dy)
    gradient = gradient if layout == "io" else materialise(gradient).T
    return einsum(f"no,{layout}->ni", dy, matrix, like.dtype), gradient


_cpu_linear.defvjp(_forward, _backward)


def linear(
    x: Float[Array, "... inputs"], matrix: Array, layout: str = "io", dtype: jnp.dtype | None = None
) -> Float[Array, "... outputs"]:
    """`layout` is `io` for a matrix of [inputs, outputs], and `oi` for its transpose."""
    if not sharding.on_cpu():
        return einsum(f"...i,{layout}->...o", x, matrix, dtype)
    rows = x.reshape(-1, x.shape[-1])
    return _cpu_linear(rows, matrix, layout, dtype or x.dtype).reshape(*x.shape[:-1], -1)
