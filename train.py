"""The same as `t5x-lite train`."""

import sys

from t5x_lite.cli.main import entry

if __name__ == "__main__":
    entry(["train", *sys.argv[1:]])
