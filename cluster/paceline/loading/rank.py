"""A further rank of a target, without Ray: `python -m paceline.loading.rank RANK FOLDER`."""

import os
import sys
from pathlib import Path

from paceline.loading.engines import follow_target

if __name__ == "__main__":
    rank = int(sys.argv[1])
    follow_target(rank, Path(sys.argv[2]), card=rank)
    os._exit(0)  # NCCL's own shutdown waits for ranks that may be gone.
