"""Builds two programs for the libraries of a third: one that is only loaded, and the kernel's floor."""

import itertools
import json
import mmap
import os
import struct
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from harness import PROJECT, WORK

PAGE = mmap.PAGESIZE
READ_WRITE = mmap.PROT_READ | mmap.PROT_WRITE
# Bits of a /proc/PID/pagemap entry.
PRESENT, FILE_PAGE, EXCLUSIVE = 1 << 63, 1 << 61, 1 << 56


@dataclass
class Mapping:
    start: int
    length: int
    protection: int
    file_offset: int
    path: str
    # One flag for each page.
    is_private: list[bool]

    @property
    def is_staged(self) -> bool:
        return self.protection == mmap.PROT_READ and all(self.is_private) and self.length > PAGE

    @property
    def first_protection(self) -> int:
        return READ_WRITE if any(self.is_private) else self.protection


def read_mappings(pid: int) -> Iterator[Mapping]:
    with open(f"/proc/{pid}/pagemap", "rb", buffering=0) as pagemap:
        for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
            addresses, permissions, file_offset, _, _, *name = line.split(maxsplit=5)
            start, end = (int(address, 16) for address in addresses.split("-"))
            protection = sum(1 << bit for bit in range(3) if permissions[bit] != "-")
            entries = os.pread(pagemap.fileno(), (end - start) // PAGE * 8, start // PAGE * 8)
            is_private = [
                entry & (PRESENT | FILE_PAGE | EXCLUSIVE) == PRESENT | EXCLUSIVE
                for (entry,) in struct.iter_unpack("Q", entries)
            ]
            yield Mapping(start, end - start, protection, int(file_offset, 16), "".join(name), is_private)


def list_library_mappings(program: Path) -> list[Mapping]:
    """Return what the stock loader maps for `program`, with every PLT slot bound."""
    with subprocess.Popen([program, "stop"], env={"LD_BIND_NOW": "1"}) as process:
        os.waitid(os.P_PID, process.pid, os.WSTOPPED)
        mappings = list(read_mappings(process.pid))
        process.kill()
    by_kernel = (str(program), "[", os.path.realpath("/lib64/ld-linux-x86-64.so.2"))
    return [each for each in mappings if not each.path.startswith(by_kernel)]


def generate_table(mappings: list[Mapping]) -> str:
    base, staging_size = mappings[0].start, 0
    maps: list[str] = []
    others: list[str] = []

    def format_step(action: str, start: int, *fields: int) -> str:
        return f"{{{action}, {start - base}, {', '.join(map(str, fields))}}}"

    for path, group in itertools.groupby(mappings, lambda each: each.path):
        if path:
            maps.append(f"{{OPEN, .path = {json.dumps(path)}}}")
        # Neighbours that differ only after `mprotect` take one call.
        merged: list[list[int]] = []
        for each in group:
            if each.is_staged:
                others.append(format_step("MOVE", each.start, each.length, 0, staging_size))
                staging_size += each.length
                continue
            start, length, protection, offset = merged[-1] if merged else (0, 0, 0, 0)
            if (start + length, protection, offset + length) == (each.start, each.first_protection, each.file_offset):
                merged[-1][1] += each.length
            else:
                merged.append([each.start, each.length, each.first_protection, each.file_offset])
            address = each.start
            for is_private, pages in itertools.groupby(each.is_private):
                length = len(list(pages)) * PAGE
                if is_private:
                    others.append(format_step("WRITE", address, length))
                address += length
            if each.first_protection != each.protection:
                others.append(format_step("PROTECT", each.start, each.length, each.protection))
        maps += (format_step("MAP_FILE_PAGES" if path else "MAP_ZEROS", *fields) for fields in merged)
    span = mappings[-1].start + mappings[-1].length - base
    steps = ",\n".join(maps + others)
    return f"#define SPAN {span}ul\n#define STAGING_SIZE {staging_size}ul\nstatic const struct step steps[] = {{{steps}}};\n"


def build_programs(model: str) -> tuple[Path, Path, int]:
    """Return a program that loads the libraries of `model` and exits, its floor, and the library count."""
    directory = WORK / "floor" / Path(model).name
    directory.mkdir(parents=True, exist_ok=True)
    loaded, floor = directory / "loaded", directory / "floor"
    listing = subprocess.run(["ldd", model], check=True, capture_output=True, text=True).stdout
    libraries = [line.split()[2] for line in listing.splitlines() if " => " in line]
    needed = subprocess.run(["patchelf", "--print-needed", model], check=True, capture_output=True, text=True)
    direct = [path for path in libraries if Path(path).name in needed.stdout.split()]
    source = PROJECT / "bench/lib/exit-early.c"
    subprocess.run(["cc", "-O2", "-o", loaded, source, "-Wl,--no-as-needed", *direct], check=True)
    (directory / "floor-table.h").write_text(generate_table(list_library_mappings(loaded)))
    subprocess.run(["cc", "-O2", "-static", f"-I{directory}", "-o", floor, PROJECT / "bench/lib/floor.c"], check=True)
    return loaded, floor, len(libraries)
