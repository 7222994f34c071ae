"""Bindings to the C kernels: they check buffers and release the GIL, and decide nothing."""

from importlib.util import find_spec

if find_spec(f"{__name__}.buffers") is None:
    raise ImportError(
        f"fastbatch's compiled core is missing from {__path__[0]}. A clone hides the installed package: "
        "run Python from another folder, or build in place with `pip install -e .`."
    )
