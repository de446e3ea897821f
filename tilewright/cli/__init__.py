"""Defines the commands' arguments and output. Their logic is in the other packages."""

import sys

from tilewright.base.platforms import require_linux
from tilewright.errors import TilewrightError

try:
    require_linux()  # before any import that another system lacks
except TilewrightError as error:
    sys.exit(f"error: {error}")
