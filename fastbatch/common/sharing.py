"""How `apply` learns that its function runs a model that shares prefixes. It cannot look into the function."""

import threading


class _Passes(threading.local):
    count = 0


# This thread's passes in which rows were free to share. It decides only the order of rows, and never a result.
SHAREABLE_PASSES = _Passes()
