"""Checks cross-built wheels without running them: each module's name, format, processor and entry point."""

import hashlib
import re
import struct
import sys
import zipfile
from pathlib import Path

SOURCES = Path(__file__).resolve().parents[1] / "fastbatch" / "_core"
ELF_ARM64, PE_X64, MACHO_ARM64 = 183, 0x8664, 0x0100000C
SYMBOL_TABLE, LIBRARY, SIGNATURE, BUILD_VERSION = 0x2, 0xC, 0x1D, 0x32  # Mach-O's load commands


def text_at(binary, start):
    return binary[start : binary.index(b"\0", start)].decode()


def check_elf(binary, entry):
    assert binary[:5] == b"\x7fELF\x02" and struct.unpack_from("<H", binary, 18) == (ELF_ARM64,), "not ELF for Arm"
    assert f"{entry}\0".encode() in binary, f"no {entry}"
    assert max(map(int, re.findall(rb"GLIBC_2\.(\d+)", binary))) <= 17, "needs a newer glibc than its tag says"


def check_pe(binary, entry):
    (header,) = struct.unpack_from("<I", binary, 0x3C)
    assert struct.unpack_from("<4sH", binary, header) == (b"PE\0\0", PE_X64), "not PE for x64"
    assert f"{entry}\0".encode() in binary, f"no {entry}"
    for library in re.findall(rb"([\w-]+)\.dll\0", binary):
        assert re.fullmatch(rb"python3\d+|kernel32|api-ms-win-crt-.*", library, re.I), f"needs {library}"


def check_macho(binary, entry):
    magic, processor, _, kind, count = struct.unpack_from("<5I", binary)
    assert (magic, processor) == (0xFEEDFACF, MACHO_ARM64) and kind in (6, 8), "not a Mach-O library for Arm"
    commands, at = {}, 32
    for _ in range(count):
        command, size, name = struct.unpack_from("<3I", binary, at)
        if command == LIBRARY:
            assert text_at(binary, at + name) == "/usr/lib/libSystem.B.dylib", f"needs {text_at(binary, at + name)}"
        commands[command], at = at + 8, at + size
    assert struct.unpack_from("<2I", binary, commands[BUILD_VERSION]) == (1, 11 << 16), "not for macOS 11"
    start, symbols, names = struct.unpack_from("<3I", binary, commands[SYMBOL_TABLE])
    table = struct.iter_unpack("<IB11x", binary[start : start + 16 * symbols])
    exported = [text_at(binary, names + name) for name, flags in table if flags == 0x0F]
    assert f"_{entry}" in exported, f"{entry} is not exported"
    assert SIGNATURE in commands, "not signed, so macOS would refuse it"
    check_signature(binary, *struct.unpack_from("<I", binary, commands[SIGNATURE]))


def check_signature(binary, start):
    """Checks the hash that the signature has for each page before it."""
    directory = binary.index(b"\xfa\xde\x0c\x02", start)
    hashes, pages, end, page_bits = struct.unpack_from(">I8xII3xB", binary, directory + 16)
    size = 1 << page_bits
    expected = b"".join(hashlib.sha256(binary[at : min(at + size, end)]).digest() for at in range(0, end, size))
    assert end == start and binary[directory + hashes :][: 32 * pages] == expected, "its signature is wrong"


CHECKS = {
    "aarch64": (check_elf, ".cpython-{}-aarch64-linux-gnu.so"),
    "amd64": (check_pe, ".cp{}-win_amd64.pyd"),
    "arm64": (check_macho, ".cpython-{}-darwin.so"),
}


def check_wheel(path):
    *_, python, abi, platforms = path.stem.split("-")
    check, suffix = CHECKS[platforms.rpartition("_")[2]]
    modules = {f"fastbatch/_core/{file.stem}{suffix.format(python[2:])}": file.stem for file in SOURCES.glob("*.pyx")}
    with zipfile.ZipFile(path) as wheel:
        assert {name for name in wheel.namelist() if name.endswith((".so", ".pyd"))} == set(modules), "other modules"
        (metadata,) = (wheel.read(name).decode() for name in wheel.namelist() if name.endswith("/WHEEL"))
        assert set(re.findall(r"Tag: (\S+)", metadata)) == {f"{python}-{abi}-{tag}" for tag in platforms.split(".")}
        for name, module in modules.items():
            check(wheel.read(name), f"PyInit_{module}")
    print(f"{path.name}: {len(modules)} modules checked")


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        check_wheel(Path(argument))
