"""Builds wheels for other platforms on Linux, with the C compiler of the `ziglang` package.

Each platform's Python comes from conda-forge, through micromamba, and is kept in build/targets.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from check_binaries import check_wheel

CHECKOUT = Path(__file__).resolve().parents[1]
WHEELS = CHECKOUT / "dist" / "release"


@dataclass(frozen=True)
class Platform:
    """In these fields, {version} is as in 3.12, {digits} as in 312, and {python} is the folder of its Python."""

    zig_target: str
    wheel_tag: str
    suffix: str
    headers: str
    link_flags: str = ""


# By conda-forge's names.
PLATFORMS = {
    "linux-aarch64": Platform(
        zig_target="aarch64-linux-gnu.2.17",
        wheel_tag="manylinux2014_aarch64.manylinux_2_17_aarch64",
        suffix=".cpython-{digits}-aarch64-linux-gnu.so",
        headers="{python}/include/python{version}",
    ),
    "win-64": Platform(
        zig_target="x86_64-windows-gnu",
        wheel_tag="win_amd64",
        suffix=".cp{digits}-win_amd64.pyd",
        headers="{python}/include",
        link_flags="{python}/libs/python{digits}.lib",
    ),
    "osx-arm64": Platform(
        zig_target="aarch64-macos.11.0",
        wheel_tag="macosx_11_0_arm64",
        suffix=".cpython-{digits}-darwin.so",
        headers="{python}/include/python{version}",
        link_flags="-undefined dynamic_lookup",
    ),
}


def run_module(*arguments, **options):
    subprocess.run([sys.executable, "-m", *arguments], check=True, **options)


def target_python(name, version):
    """Returns the folder of that platform's Python, which is fetched if it is not there."""
    folder = CHECKOUT / "build" / "targets" / f"{name}-{version}"
    if not any(folder.glob("conda-meta/python-3*.json")):
        shutil.rmtree(folder, ignore_errors=True)  # What a failed attempt left would stop this one.
        command = ["micromamba", "create", "--quiet", "--yes", "--no-pyc", "--prefix", folder, "--platform", name]
        # The build's name rules out the free-threaded Python, which has another ABI.
        python = f"python={version}.*=*_cp{version.replace('.', '')}" if int(version[2:]) >= 13 else f"python={version}"
        environment = os.environ | {"CONDA_OVERRIDE_OSX": "11.0"}  # Newer Pythons ask which macOS they are for.
        subprocess.run(
            [*command, "--override-channels", "--channel", "conda-forge", python], check=True, env=environment
        )
    return folder


def unpacked_sdist(scratch):
    run_module("build", "--quiet", "--sdist", "--no-isolation", "--outdir", scratch, CHECKOUT)
    shutil.unpack_archive(next(scratch.glob("*.tar.gz")), scratch / "source")
    return next((scratch / "source").iterdir())


def build_wheel(source, name, version):
    """Builds one wheel with setup.py, and gives it the tags of its platform in place of this machine's."""
    platform, digits = PLATFORMS[name], version.replace(".", "")
    fields = {"python": target_python(name, version), "version": version, "digits": digits}
    compiler = f"{sys.executable} -m ziglang cc -target {platform.zig_target} -mcpu=baseline"
    environment = os.environ | {
        "CC": compiler,
        "CFLAGS": f"-DNDEBUG -g0 -fwrapv -fvisibility=hidden -I{platform.headers.format(**fields)}",
        "CPPFLAGS": "",
        "LDSHARED": f"{compiler} -shared -s",
        "LDFLAGS": platform.link_flags.format(**fields),
        "SETUPTOOLS_EXT_SUFFIX": platform.suffix.format(**fields),
    }
    # Cython's C files suit every platform, and stay.
    for folder in [*source.glob("build/lib.*"), *source.glob("build/temp.*")]:
        shutil.rmtree(folder)
    run_module("build", "--quiet", "--wheel", "--no-isolation", source, env=environment)
    tags = f"--python-tag=cp{digits}", f"--abi-tag=cp{digits}", f"--platform-tag={platform.wheel_tag}"
    run_module("wheel", "tags", "--remove", *tags, *source.glob("dist/*.whl"))
    (wheel,) = source.glob("dist/*.whl")
    WHEELS.mkdir(parents=True, exist_ok=True)
    return shutil.move(wheel, WHEELS / wheel.name)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("versions", nargs="+", help="of Python, as in 3.12")
    parser.add_argument("--platforms", nargs="+", choices=PLATFORMS, default=list(PLATFORMS))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        source = unpacked_sdist(Path(scratch))
        for version in options.versions:
            for name in options.platforms:
                check_wheel(build_wheel(source, name, version))


if __name__ == "__main__":
    main()
