"""Faster PyTorch and Hugging Face training by not computing on padding."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fastbatch.collators.language import CausalLMCollator as CausalLMCollator
    from fastbatch.collators.language import MaskedLMCollator as MaskedLMCollator
    from fastbatch.collators.padding import Collator as Collator
    from fastbatch.data.lengths import lengths_of as lengths_of
    from fastbatch.data.mixture import Mixture as Mixture
    from fastbatch.data.mixture_stream import MixtureStream as MixtureStream
    from fastbatch.data.precompute import precompute as precompute
    from fastbatch.data.ragged import Ragged as Ragged
    from fastbatch.data.store import load as load
    from fastbatch.data.store import save as save
    from fastbatch.data.table import Table as Table
    from fastbatch.hf.attach import attach as attach
    from fastbatch.hf.packing import PackingCollator as PackingCollator
    from fastbatch.hf.verify import verify_packing as verify_packing
    from fastbatch.models.unpad import unpad as unpad
    from fastbatch.planning.packs import pack as pack
    from fastbatch.planning.plan import Plan as Plan
    from fastbatch.planning.report import report as report
    from fastbatch.samplers.kinds import BatchSampler as BatchSampler
    from fastbatch.samplers.kinds import PackingSampler as PackingSampler
    from fastbatch.samplers.kinds import ShapeSampler as ShapeSampler
    from fastbatch.samplers.stream import BatchStream as BatchStream

# Each name loads on first use, so that importing fastbatch loads neither torch nor transformers.
_MODULES = {
    "BatchSampler": "samplers.kinds",
    "BatchStream": "samplers.stream",
    "CausalLMCollator": "collators.language",
    "Collator": "collators.padding",
    "MaskedLMCollator": "collators.language",
    "Mixture": "data.mixture",
    "MixtureStream": "data.mixture_stream",
    "PackingCollator": "hf.packing",
    "PackingSampler": "samplers.kinds",
    "Plan": "planning.plan",
    "Ragged": "data.ragged",
    "ShapeSampler": "samplers.kinds",
    "Table": "data.table",
    "attach": "hf.attach",
    "lengths_of": "data.lengths",
    "load": "data.store",
    "pack": "planning.packs",
    "precompute": "data.precompute",
    "report": "planning.report",
    "save": "data.store",
    "unpad": "models.unpad",
    "verify_packing": "hf.verify",
}

if not TYPE_CHECKING:
    __all__ = list(_MODULES)

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module 'fastbatch' has no attribute {name!r}")
        globals()[name] = getattr(import_module(f"fastbatch.{_MODULES[name]}"), name)
        return globals()[name]


def __dir__() -> list[str]:
    return list(_MODULES)
