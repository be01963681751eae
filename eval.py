"""The same as `t5x-lite eval`."""

import sys

from t5x_lite.cli.main import entry

if __name__ == "__main__":
    entry(["eval", *sys.argv[1:]])
