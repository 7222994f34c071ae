import os
from glob import glob

from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

# Fused multiply-adds round differently, and every rank must compute the same plan.
MSVC_FLAGS = ["/O2", "/std:c11", "/fp:precise"]
GNU_FLAGS = ["-O3", "-std=c11", "-ffp-contract=off"]
SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"] if os.getenv("FASTBATCH_SANITIZE") else []
if SANITIZERS:
    # Python's own flags include -fwrapv, which would hide signed overflow.
    GNU_FLAGS += [*SANITIZERS, "-O1", "-fno-wrapv", "-fstrict-overflow", "-Wall", "-Werror"]

# Each Cython module, and the files of csrc/ whose kernels it calls.
MODULES = {
    "buffers": ["locate"],
    "cells": ["locate", "fill"],
    "lists": [],
    "fill": ["mask"],
    "plans": ["rng", "sort", "cut", "balance", "mix"],
    "parts": ["rng", "tile", "cut_parts", "pool", "split", "bisect"],
    "packs": ["pack_best_fit", "pack_least_slack", "pack_relaxed", "pack_deal", "pack_refill"],
    "layout": ["rows", "prefixes"],
}
extensions = [
    Extension(
        f"fastbatch._core.{module}",
        sources=[f"fastbatch/_core/{module}.pyx", *(f"csrc/{name}.c" for name in kernels)],
        depends=sorted(glob("csrc/*.h")),
        include_dirs=["csrc"],
        extra_link_args=SANITIZERS,
    )
    for module, kernels in MODULES.items()
]


class BuildWithCompilersFlags(build_ext):
    """Picks the flags by the compiler, which may be gcc or clang on Windows, or build for another system."""

    def build_extension(self, extension):
        extension.extra_compile_args = MSVC_FLAGS if self.compiler.compiler_type == "msvc" else GNU_FLAGS
        super().build_extension(extension)


setup(
    ext_modules=cythonize(extensions, build_dir="build", compiler_directives={"language_level": 3}),
    cmdclass={"build_ext": BuildWithCompilersFlags},
)
