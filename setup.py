import sys
from glob import glob

from Cython.Build import cythonize
from setuptools import Extension, setup

# Fused multiply-adds round differently, and every rank must compute the same plan.
FLAGS = ["/O2", "/std:c11", "/fp:precise"] if sys.platform == "win32" else ["-O3", "-std=c11", "-ffp-contract=off"]

native = Extension(
    "fastbatch._core.native",
    sources=["fastbatch/_core/native.pyx", *sorted(glob("csrc/*.c"))],
    depends=sorted(glob("csrc/*.h")),
    include_dirs=["csrc"],
    extra_compile_args=FLAGS,
)

setup(ext_modules=cythonize([native], build_dir="build", compiler_directives={"language_level": 3}))
