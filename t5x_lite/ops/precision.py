"""Which floating-point type a backend computes in."""

import jax
from numpy._core._multiarray_umath import __cpu_features__


def _has_bfloat16(gpu: jax.Device) -> bool:
    """NVIDIA's have it from compute capability 8.0 on. AMD's give a name, such as `gfx90a`."""
    major = str(gpu.compute_capability).partition(".")[0]
    return not major.isdecimal() or int(major) >= 8


def cpu_gains_from_bfloat16(width: int) -> bool:
    """Whether this CPU trains faster with the inputs of products rounded to bfloat16.

    Without instructions for it that is slower. No gain has been measured below a width of 128.
    """
    return width >= 128 and __cpu_features__.get("AVX512BF16", False)


def compute_dtype(asked: str, platform: str) -> str:
    """Resolves `auto` to bfloat16 where every device has hardware for it, and else to float32."""
    if asked != "auto":
        return asked
    fast = all(map(_has_bfloat16, jax.devices())) if platform == "gpu" else platform != "cpu"
    return "bfloat16" if fast else "float32"
