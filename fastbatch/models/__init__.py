"""What we know of transformers' models: unpadding, attention over rows, and the check of both."""

import sys

from fastbatch.models import restore

# Models that were pickled in format 1 name these two modules.
sys.modules[f"{__name__}.outer"] = sys.modules[f"{__name__}.state"] = restore
