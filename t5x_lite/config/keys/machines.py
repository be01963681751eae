"""Keys for devices and hosts."""

from t5x_lite.config.keys.key import Key, resumable

KEYS = {
    "train.tf32": resumable(
        False, "Let a GPU use TF32 for the training step's float32 products.", before=False
    ),
    "train.bfloat16_products": Key(
        bool,
        "Round the inputs of the training step's float32 products to bfloat16. Default: with "
        "`model.dtype=auto`, on a CPU with AVX-512 BF16, from a width of 128.",
        before=False,
    ),
    "mesh.data": resumable(
        -1, "Data parallelism: devices that split the batch; -1 takes those left over.", low=-1
    ),
    "mesh.fsdp": resumable(
        1, "FSDP: devices that split the batch, weights and optimiser state.", low=-1
    ),
    "mesh.model": resumable(
        1, "Tensor parallelism: devices that split heads, feed-forward and vocabulary.", low=-1
    ),
    "model.gather": resumable(
        "auto",
        "Under `mesh.fsdp`, gather all weights `once` a step, or each `layer`'s when it runs. "
        "`auto`: once, if they take at most 2 GiB.",
        choices=("auto", "once", "layer"),
        before="auto",
    ),
    "model.scan": resumable(
        "auto",
        "Compile one layer and loop over it. `auto`: in training very large or deep models.",
        choices=("auto", "true", "false"),
        before="auto",
    ),
    "hosts.platform": resumable(
        "", "Fail unless the devices are of this kind.", choices=("", "cpu", "gpu", "tpu")
    ),
    "hosts.coordinator": resumable("", "`HOST:PORT` of process 0, or `$T5X_LITE_COORDINATOR`."),
    "hosts.count": resumable(int, "The number of processes, or `$T5X_LITE_PROCESS_COUNT`.", low=1),
    "hosts.index": resumable(int, "This process's number, or `$T5X_LITE_PROCESS_ID`.", low=0),
    "hosts.timeout": resumable(300, "Seconds until a missing or dead peer ends the run.", low=1),
}
