"""The `gpstudy` command, which is also `python -m gpstudy`."""

import sys

from gpstudy.cli import main
from gpstudy.core.gc_settings import configure_garbage_collection


def start() -> int:
    configure_garbage_collection()
    return main()


if __name__ == "__main__":
    sys.exit(start())
