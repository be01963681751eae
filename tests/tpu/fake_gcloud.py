"""A `gcloud compute tpus tpu-vm` whose workers are local folders under $FAKE_CLOUD.

Only Google's side is imitated. What ssh is given goes to a real shell in each worker's folder.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

CLOUD = Path(os.environ["FAKE_CLOUD"])
NODE = CLOUD / "node.json"
WORKERS = CLOUD / "workers"


def create(name: str, flags: dict[str, str]) -> int:
    if NODE.exists():
        return 1
    count = max(1, int(flags["accelerator-type"].split("-")[1]) // 8)
    for index in range(count):
        (WORKERS / str(index)).mkdir(parents=True)
    node = {
        "name": f"projects/p/locations/z/nodes/{name}",
        "state": "READY",
        "acceleratorType": flags["accelerator-type"],
        "runtimeVersion": flags["version"],
        "schedulingConfig": {"spot": True} if "spot" in flags else {},
        "networkConfig": {"network": flags.get("network", "default")},
        "networkEndpoints": [{"port": 8470}] * count,
    }
    NODE.write_text(json.dumps(node))
    return 0


def ssh(homes: list[Path], command: str) -> int:
    shells = []
    for home in homes:
        env = {"HOME": str(home), "HOSTNAME": f"w-{home.name}", "T5X_LITE_PROCESS_ID": home.name}
        shells.append(subprocess.Popen(["bash", "-c", command], cwd=home, env=os.environ | env))
    return max([shell.wait() for shell in shells])


def main(arguments: list[str]) -> int:
    with (CLOUD / "calls.jsonl").open("a") as calls:
        print(json.dumps(["gcloud", *arguments]), file=calls)
    verb, *positional = [word for word in arguments[3:] if not word.startswith("--")]
    flags = dict(word[2:].partition("=")[::2] for word in arguments if word.startswith("--"))
    if (refusal := CLOUD / f"fail-next-{verb}").exists():
        refusal.unlink()
        return 1
    if verb == "list":
        print(f"[{NODE.read_text() if NODE.exists() else ''}]")
        return 0
    if verb == "create":
        return create(positional[0], flags)
    if not NODE.exists():
        return 1
    if verb == "delete":
        NODE.unlink()
        shutil.rmtree(WORKERS)
        return 0
    if json.loads(NODE.read_text())["state"] != "READY":
        return 1
    worker = flags.get("worker", "0")
    homes = sorted(WORKERS.iterdir()) if worker == "all" else [WORKERS / worker]
    if verb == "ssh":
        return ssh(homes, flags["command"])
    for home in homes:
        for source in positional[:-1]:
            shutil.copy(source, home)
    return 0


sys.exit(main(sys.argv[1:]))
