"""Faster PyTorch and Hugging Face training by not computing on padding."""

import re
from importlib import import_module
from pathlib import Path

# The stub beside this file lists the public names. Each loads on first use, so that neither torch nor transformers
# is loaded before it is needed.
_STUB = Path(__file__).with_suffix(".pyi").read_text("utf-8")
_MODULES = {name: module for module, name in re.findall(r"from (\S+) import (\w+)", _STUB)}
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module 'fastbatch' has no attribute {name!r}")
    globals()[name] = getattr(import_module(_MODULES[name]), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
