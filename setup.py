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

native = Extension(
    "fastbatch._core.native",
    sources=["fastbatch/_core/native.pyx", *sorted(glob("csrc/*.c"))],
    depends=sorted(glob("csrc/*.h")),
    include_dirs=["csrc"],
    extra_compile_args=FLAGS,
    extra_link_args=SANITIZERS,
)

setup(ext_modules=cythonize([native], build_dir="build", compiler_directives={"language_level": 3}))
