"""What has to happen once in a process, before any array exists."""

import jax
from jax.sharding import Mesh

from t5x_lite import files, hosts, sharding
from t5x_lite.api.logs import show_logs
from t5x_lite.config import Config


def start(config: Config, alone: bool = False) -> Mesh:
    """Joins the other hosts, unless `alone`, and makes the mesh."""
    show_logs()
    if jax.config.jax_compilation_cache_dir is None:  # type: ignore[attr-defined]
        jax.config.update("jax_compilation_cache_dir", str(files.cache_home() / "xla"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
    if not alone:
        hosts.start(config.hosts)
    return sharding.make_mesh(config.mesh, jax.local_devices() if alone else None)
