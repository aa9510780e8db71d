import sys

from .cli import main

if __name__ == "__main__":  # The benchmark's child processes import this module too.
    sys.exit(main())
