import sys

from jaxzero._cli import main

if __name__ == "__main__":
    sys.exit(main())
