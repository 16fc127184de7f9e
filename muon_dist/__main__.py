"""`python -m muon_dist`, which is how torchrun starts the command."""

import sys

from muon_dist.cli import main

if __name__ == "__main__":
    sys.exit(main())
