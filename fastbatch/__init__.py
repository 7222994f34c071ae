"""Faster PyTorch and Hugging Face training by not computing on padding."""

from importlib import import_module

from fastbatch.pickles import find_moved_modules

# Each name loads on first use, so that importing fastbatch loads neither torch nor transformers.
_NAMES = {
    "collators.kinds": "CausalLMCollator Collator MaskedLMCollator",
    "mixing.mixture": "Mixture",
    "streams.mixture_stream": "MixtureStream",
    "store.precompute": "precompute",
    "table.ragged": "Ragged",
    "store.folders": "load save",
    "table.table": "Table lengths_of",
    "adapters.attach": "attach",
    "models.packing": "PackingCollator",
    "models.verify": "verify_packing",
    "models.unpad": "unpad",
    "planning.packs": "pack",
    "planning.plan": "Plan",
    "planning.report": "report",
    "samplers.kinds": "BatchSampler PackingSampler ShapeSampler",
    "streams.batch_stream": "BatchStream",
}
_MODULES = {name: module for module, names in _NAMES.items() for name in names.split()}
__all__ = sorted(_MODULES)

find_moved_modules()


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module 'fastbatch' has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"fastbatch.{_MODULES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
