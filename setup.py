import os
import sys
from glob import glob

from Cython.Build import cythonize
from setuptools import Extension, setup

# Fused multiply-adds round differently, and every rank must compute the same plan.
FLAGS = ["/O2", "/std:c11", "/fp:precise"] if sys.platform == "win32" else ["-O3", "-std=c11", "-ffp-contract=off"]
SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"] if os.getenv("FASTBATCH_SANITIZE") else []
if SANITIZERS:
    # Python's own flags include -fwrapv, which would hide signed overflow.
    FLAGS += [*SANITIZERS, "-O1", "-fno-wrapv", "-fstrict-overflow", "-Wall", "-Werror"]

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
        extra_compile_args=FLAGS,
        extra_link_args=SANITIZERS,
    )
    for module, kernels in MODULES.items()
]

setup(ext_modules=cythonize(extensions, build_dir="build", compiler_directives={"language_level": 3}))
