"""`python -m functional_loader`."""

import sys

from functional_loader.tools.cli import main

if __name__ == "__main__":
    sys.exit(main())
