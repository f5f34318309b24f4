"""`python -m fp8_iree` is `fp8-iree`."""

import sys

from fp8_iree.cli import main

sys.exit(main())
