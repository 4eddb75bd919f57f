"""Times commands in throwaway roots, in turns, and prints the ratios."""

import math
import os
import random
import shlex
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

PROJECT = Path(__file__).resolve().parents[2]
WORK = PROJECT / "target" / "bench"
HELLO = WORK / "hello"
FORELINK = os.environ["FORELINK_BINARY"]
PATH = "/usr/sbin:/usr/bin:/sbin:/bin"
SECONDS = float(os.environ.get("BENCH_SECONDS", "3"))
FEWEST_ROUNDS = 7

TWELVE = [
    f"{WORK}/empty",
    "ls /",
    "openssl version",
    "curl --version",
    "pdftotext -v",
    "convert -version",
    "apt-get --version",
    "qemu-system-x86_64 --version",
    "clang-16 --version",
    "gdb --version",
    "gdalinfo --version",
    "ffmpeg -version",
]
# gdb starts this.
CHILDREN = "iconv"
# What maintainer scripts and init scripts are made of: 600 starts of twelve programs.
SMALL_PROGRAMS = """for n in $(seq 50); do
    name=$(basename /usr/share/doc/$n.txt); dirname /etc/$name; date +%s; uname -r
    cat /etc/passwd | grep root | cut -d: -f1 | tr a-z A-Z | sed s/R/r/ | sort | wc -l; ls /
done"""


def set_up() -> None:
    """Install the programs that are measured, and build the two small ones."""
    subprocess.run([PROJECT / "tests/install-packages", PROJECT / "bench/packages"], check=True)
    WORK.mkdir(parents=True, exist_ok=True)
    stopwatch = PROJECT / "bench/lib/stopwatch.c"
    subprocess.run(["cc", "-O2", "-static", "-o", WORK / "stopwatch", stopwatch], check=True)
    empty = ["cc", "-O2", "-xc", "-o", str(WORK / "empty"), "-"]
    subprocess.run(empty, input=b"int main(void) {}", check=True)


def install(*packages: str) -> None:
    (WORK / "packages").write_text("".join(f"{name}\n" for name in packages))
    subprocess.run([PROJECT / "tests/install-packages", WORK / "packages"], check=True)


def fetch_hello() -> None:
    """The source of GNU Hello, from Debian's mirror."""
    if not (HELLO / "configure").exists():
        shutil.rmtree(HELLO, ignore_errors=True)
        (HELLO / "lists/partial").mkdir(parents=True)
        fetch = """apt-get indextargets --format 'deb-src $(REPO_URI) bookworm main' |
                grep -m1 '/debian/ ' >sources.list
            set -- -qq -o Dir::Etc::SourceList=$PWD/sources.list -o Dir::Etc::SourceParts=/dev/null \
                -o Dir::State::Lists=$PWD/lists -o Dir::Cache=$PWD -o APT::Sandbox::User=root
            apt-get "$@" update; apt-get "$@" source --download-only hello
            tar --strip-components=1 -xf hello*.orig.tar.gz"""
        subprocess.run(["sh", "-ec", fetch], cwd=HELLO, check=True)


@dataclass(frozen=True)
class Sample:
    milliseconds: float
    peak_kib: int
    status: int


class Root:
    """A private view of this machine's root, with a stopwatch waiting in it."""

    def __init__(self, stopwatch: "subprocess.Popen[str]") -> None:
        self.stopwatch = stopwatch

    def run(self, command: str, *variables: str) -> Sample:
        assert self.stopwatch.stdin and self.stopwatch.stdout
        program, *arguments = shlex.split(command)
        program = shutil.which(program, path=PATH) or program
        environment = [f"PATH={PATH}", "HOME=/root", *variables]
        print(*environment, "", program, *arguments, sep="\t", file=self.stopwatch.stdin)
        self.stopwatch.stdin.flush()
        nanoseconds, peak, status = map(int, self.stopwatch.stdout.readline().split())
        return Sample(nanoseconds / 1e6, peak, status)

    def must(self, command: str, *variables: str) -> Sample:
        sample = self.run(command, *variables)
        if sample.status != 0:
            sys.exit(f"{command} ended with wait status {sample.status}")
        return sample


@contextmanager
def start_stopwatch(*wrapper: Path) -> Iterator[Root]:
    command, pipe = [*wrapper, WORK / "stopwatch"], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, cwd=WORK) as stopwatch:
        yield Root(stopwatch)


def root() -> AbstractContextManager[Root]:
    return start_stopwatch(PROJECT / "tests/sandbox")


@contextmanager
def open_roots(is_overlay: bool = False) -> Iterator[tuple[Root, Root]]:
    """A stock root and an enabled one, with empty caches on the checkout's disk. Commands must write
    only below WORK, unless `is_overlay` or BENCH_OVERLAY makes the roots overlays, as in a container."""
    if is_overlay or os.environ.get("BENCH_OVERLAY"):
        with root() as stock, root() as enabled:
            enabled.must(f"{FORELINK} enable")
            yield stock, enabled
        return
    with tempfile.TemporaryDirectory(dir=WORK) as name:
        directory, wrapper = Path(name), PROJECT / "bench/lib/disk-root"
        for path in ("stock/cache", "enabled/cache", "enabled/lib64"):
            (directory / path).mkdir(parents=True)
        export_loader = f"{FORELINK} enable >/dev/null; cp -L /lib64/ld-linux-x86-64.so.2 {directory}/enabled/lib64"
        subprocess.run([PROJECT / "tests/sandbox", "--share", directory, "sh", "-ec", export_loader], check=True)
        with (
            start_stopwatch(wrapper, directory / "stock") as stock,
            start_stopwatch(wrapper, directory / "enabled") as enabled,
        ):
            yield stock, enabled


@dataclass
class Contender:
    """One way of running a command, and its samples."""

    root: Root
    command: str
    variables: Sequence[str] = ()
    samples: list[Sample] = field(default_factory=list)

    @property
    def milliseconds(self) -> float:
        return statistics.median(sample.milliseconds for sample in self.samples)

    @property
    def peak_mib(self) -> float:
        return statistics.median(sample.peak_kib for sample in self.samples) / 1024

    def speedup(self, baseline: "Contender") -> float:
        return baseline.milliseconds / self.milliseconds

    def against(self, baseline: "Contender") -> str:
        """The ratio of the medians, and the middle half of the ratios within a round."""
        pairs = zip(baseline.samples, self.samples, strict=True)
        low, _, high = statistics.quantiles(a.milliseconds / b.milliseconds for a, b in pairs)
        return f"{self.speedup(baseline):.2f} ({low:.2f}-{high:.2f})"


def race(*contenders: Contender, rounds: int = FEWEST_ROUNDS) -> None:
    """Run each in turn, in a new order each round. All must end with the same status."""
    order, shuffle = list(contenders), random.Random(1).shuffle
    statuses = {each.root.run(each.command, *each.variables).status for each in order * 2}
    deadline = time.monotonic() + SECONDS
    while len(order[0].samples) < rounds or time.monotonic() < deadline:
        shuffle(order)
        for each in order:
            each.samples.append(each.root.run(each.command, *each.variables))
            statuses.add(each.samples[-1].status)
    if len(statuses) != 1:
        sys.exit(f"{contenders[0].command}: the runs ended differently: {statuses}")


def geometric_mean(ratios: Sequence[float]) -> float:
    return math.exp(statistics.fmean(map(math.log, ratios)))


def row(label: str, *cells: object) -> None:
    label = label.replace(f"{WORK}/", "")[:38]
    texts = (f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in cells)
    print(f"{label:38}", *(f"{text:>18}" for text in texts), flush=True)
