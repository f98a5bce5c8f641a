"""`python -m shardforge`: the command line."""

import sys
from pathlib import Path

# `-m` puts the working directory first on the path, where a user's service.py or store.py would hide our packages.
if not sys.flags.safe_path and Path(sys.path[0]).resolve() != Path(__file__).resolve().parent.parent:
    del sys.path[0]

from shardforge.cli import main

main()
