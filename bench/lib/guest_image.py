"""Builds, boots and times the images of the appliance benchmarks."""

import difflib
import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from harness import FORELINK, PATH, PROJECT, WORK, row

FILES = PROJECT / "bench/appliance"
# The rates of an eMMC, per second.
DISK_BYTES, DISK_REQUESTS = 100_000_000, 3300
ROOT_MODULES = ("virtio_pmem", "nd_pmem", "crc32c_generic", "ext4")
HARDWARE = """
    -machine q35 -m 1G,slots=1,maxmem=3G -device bochs-display,xres=1280,yres=720
    -audiodev none,id=sound -device intel-hda -device hda-output,audiodev=sound
    -device virtio-net-pci,romfile=
    -device qemu-xhci -device usb-kbd -device i6300esb -device virtio-pmem-pci,memdev=disk
"""
# Kernel advice of other kinds defers or reorders drivers that the first frame needs.
ACCEPTED_KINDS = {"crypto-self-tests", "unused-feature", "absent-device", "calibration", "rtc"}
# The appliances use what these would turn off.
REFUSED_PARAMETERS = {"ipv6.disable=1"}

Advice = dict[str, Any]


def run(*command: str | Path, stdin: bytes | None = None, cwd: Path | None = None) -> bytes:
    return subprocess.run(command, input=stdin, cwd=cwd, stdout=subprocess.PIPE, check=True).stdout


@dataclass(frozen=True)
class Image:
    kernel: Path
    initramfs: Path
    disk: Path
    parameters: tuple[str, ...] = ("quiet", "module.sig_enforce=1")

    def add_parameters(self, *parameters: str) -> "Image":
        return replace(self, parameters=self.parameters + parameters)

    def boot(self, name: str, job: str) -> str:
        """Returns the serial log. Only the writes of the job `learn` reach the disk's file."""
        print(f"booting: {name}", file=sys.stderr, flush=True)
        parameters = [*self.parameters, f"job={job}"]
        parameters += [f"disk_bytes={DISK_BYTES}", f"disk_requests={DISK_REQUESTS}"]
        disk = f"memory-backend-file,id=disk,mem-path={self.disk},size={self.disk.stat().st_size}"
        command: list[str | Path] = [PROJECT / "tests/guest/boot", "--timeout", "1800", "--icount"]
        command += ["--append", " ".join(parameters), self.kernel, "/dev/null", "--"]
        command += [*HARDWARE.split(), "-initrd", self.initramfs]
        command += ["-object", f"{disk},share={'on' if job == 'learn' else 'off'}"]
        # This shows the firmware's and the decompressor's lines on the serial port.
        command += ["-machine", "graphics=off"] if job == "diagnose" else []
        guest = subprocess.run(command, capture_output=True, check=False)
        log = (guest.stdout + guest.stderr).decode(errors="replace")
        Path(f"{name}.log").write_text(log)
        if guest.returncode != 0:
            sys.exit(f"{log[-3000:]}\n{name}: the guest ended with status {guest.returncode}")
        return log


@dataclass(frozen=True)
class Boot:
    """The times end at the first frame."""

    from_reset_ms: float
    from_init_ms: float
    read_mb: float
    log: str


def measure_boot(name: str, image: Image, job: str = "play") -> Boot:
    log = image.boot(name, job)
    size, start, end = map(float, re.findall(r"disk: (\d+) bytes from (\S+) to (\S+)", log)[0])
    if not 0.8 < size / (end - start) / DISK_BYTES < 1.25:
        sys.exit(f"{name}: the disk gave {size:.0f} bytes in {end - start:.2f} s")
    # QEMU puts these two in memory at once. A boot loader would read them from the disk.
    loaded_bytes = image.kernel.stat().st_size + image.initramfs.stat().st_size
    reset_ns, uptime = re.findall(r"first frame: (\d+) ns after reset, uptime (\S+)", log)[0]
    init_uptime = re.findall(r"init starts: uptime (\S+)", log)[0]
    read_bytes = loaded_bytes + int(re.findall(r"disk: (\d+) bytes so far", log)[0])
    return Boot(
        from_reset_ms=int(reset_ns) / 1e6 + loaded_bytes / DISK_BYTES * 1000,
        from_init_ms=(float(uptime) - float(init_uptime)) * 1000,
        read_mb=read_bytes / 1e6,
        log=log,
    )


def require_same_features(name: str, stock_log: str, log: str) -> None:
    expected, actual = (re.findall(r"feature: (.*)", text) for text in (stock_log, log))
    if differences := list(difflib.unified_diff(expected, actual, "stock", name, lineterm="")):
        sys.exit("\n".join(["the features differ:", *differences]))


class Measurements:
    """The boots of one benchmark. Each must have the features of the first."""

    def __init__(self) -> None:
        self.boots: dict[str, Boot] = {}

    def measure(self, name: str, image: Image, job: str = "play") -> Boot:
        boot = self.boots[name] = measure_boot(name, image, job)
        require_same_features(name, next(iter(self.boots.values())).log, boot.log)
        return boot

    def print_steps(
        self, title: str, names: Sequence[str], get_ms: Callable[[Boot], float], target: float
    ) -> bool:
        """Prints each step's share of the saving. Returns whether the last reaches `target`."""
        times = [get_ms(self.boots[name]) for name in names]
        row(title, "ms", "saved", "share", "against stock", "MB read")
        for name, before, after in zip(names, [times[0], *times], times):
            share = f"{(before - after) / (times[0] - times[-1]):.0%}"
            cells = (round(after), round(before - after), share, times[0] / after)
            row(name, *cells, round(self.boots[name].read_mb))
        ratio = times[0] / times[-1]
        print(f"{ratio:.2f}x against a target of {target}x{'' if ratio >= target else ': MISSED'}")
        return ratio >= target


class Builder:
    """Makes images of `root`, in an empty working directory."""

    def __init__(self, name: str, disk_mb: int) -> None:
        os.environ["PATH"] = PATH
        run(PROJECT / "tests/install-packages", FILES / "packages")
        self.kernel = Path(run(PROJECT / "tests/guest/kernel", "6.12").decode().strip())
        self.release = (self.kernel / "release").read_text().strip()
        self.trusting = self.kernel / "trusting"
        if not (self.trusting / "kernel").exists():
            arguments = ("--vmlinuz", self.kernel / "vmlinuz", "rsa", self.trusting)
            run(PROJECT / "tests/kmod/trust-key", *arguments)
        shutil.rmtree(WORK / name, ignore_errors=True)
        (WORK / name).mkdir(parents=True)
        os.chdir(WORK / name)
        self.root, self.disk_mb = WORK / name / "root", disk_mb

    def install_player(self) -> None:
        """Adds bench/appliance, the video clip and forelink to the root."""
        directory = self.root / "appliance"
        shutil.copytree(FILES, directory)
        shutil.copy(FORELINK, self.root / "usr/bin/forelink")
        run("cc", "-O2", "-static", "-o", directory / "show-frame", FILES / "show-frame.c")
        clip = "-v error -f lavfi -i testsrc2=size=1280x720:duration=1 -c:v libx264 -threads 1"
        run("ffmpeg", *clip.split(), directory / "clip.mp4")

    def make_stock_image(self, modules: Path) -> Image:
        return self._make_image("stock", self.kernel / "vmlinuz", modules)

    def make_optimized_image(self, modules: Path) -> Image:
        """Rewrites `modules`, and signs them with a key that the image's kernel trusts."""
        kernel, key = self.trusting / "kernel", self.trusting / "key.pem"
        # On a processor without SHA instructions, SHA-512 is the cheaper digest.
        signing = ("--sign", key, self.trusting / "cert.der", "--digest", "sha512")
        run(FORELINK, "kmod", "optimize", *signing, "--kernel", kernel, "--out", "tree", modules)
        return self._make_image("optimized", kernel, Path("tree"))

    def _make_image(self, name: str, kernel: Path, modules: Path) -> Image:
        tree = self.root / "lib/modules" / self.release
        shutil.rmtree(tree, ignore_errors=True)
        shutil.copytree(modules, tree, symlinks=True)
        run("depmod", "-b", self.root, self.release)
        return Image(kernel, self._make_initramfs(name), self.make_disk(name))

    def make_disk(self, name: str) -> Path:
        """Packs the root with new inode numbers."""
        disk = Path(f"{name}.disk")
        run("mke2fs", "-q", "-t", "ext4", "-b", "4096", "-d", self.root, disk, f"{self.disk_mb}M")
        return disk

    def run_forelink(self, command: str, *arguments: str | Path) -> None:
        run(FORELINK, command, "--root", self.root, *arguments)

    def make_sealed_disk(self, name: str) -> Path:
        for command in ("enable", "seal", "check"):
            self.run_forelink(command)
        return self.make_disk(name)

    def _make_initramfs(self, name: str) -> Path:
        """Holds only what mounts the root. As in Debian's, the modules in it are not compressed."""
        directory = Path(f"{name}.initramfs")
        for path in ("bin", "usr/bin", "dev", "proc", "sys", "root", "modules"):
            (directory / path).mkdir(parents=True)
        shutil.copy(shutil.which("busybox") or "busybox", directory / "bin")
        (directory / "bin/sh").symlink_to("busybox")
        shutil.copy(FILES / "initramfs-init", directory / "init")
        modprobe = ("modprobe", "-C", "/dev/null", "-S", self.release, "--show-depends", "-d")
        commands = run(*modprobe, self.root, "-a", *ROOT_MODULES).decode()
        modules = re.findall(r"insmod (\S+)", commands)
        # The crc32c driver for SSE 4.2 does not load on this processor.
        for index, module in enumerate(dict.fromkeys(it for it in modules if "intel" not in it)):
            (directory / f"modules/{index:02}.ko").write_bytes(run("xz", "-dcf", module))
        archive, files = Path(f"{name}.cpio"), run("find", ".", cwd=directory)
        cpio = ("cpio", "--quiet", "-o", "-Hnewc", "-R0:0")
        archive.write_bytes(run(*cpio, stdin=files, cwd=directory))
        run("zstd", "-q", "-9", archive)
        run("lz4", "-q", "-9", "-l", archive, f"{archive}.lz4")
        return Path(f"{archive}.zst")


def save_machine_profile(log: str) -> Path:
    """Stores what `forelink machine` printed in the guest."""
    profile = Path("device.json")
    profile.write_text(re.findall(r"^\{$.*?^\}$", log, re.M | re.S)[0])
    return profile


def list_advice(log: bytes, *options: str) -> list[Advice]:
    report = json.loads(run(FORELINK, "boot", "report", "--json", *options, "-", stdin=log))
    return list(report["advice"])


def apply_kernel_advice(image: Image, advice_list: Sequence[Advice]) -> Image:
    """Changes the kernel parameters and the compression of the initramfs."""
    for advice in advice_list:
        if advice["kind"] == "initramfs-compression":
            image = replace(image, initramfs=image.initramfs.with_suffix(".lz4"))
        elif advice["kind"] in ACCEPTED_KINDS and REFUSED_PARAMETERS.isdisjoint(advice["add"]):
            kept = (it for it in image.parameters if it not in advice["remove"])
            image = replace(image, parameters=tuple(dict.fromkeys([*kept, *advice["add"]])))
    return image


def print_kernel_advice(before: Image, after: Image) -> None:
    added = [parameter for parameter in after.parameters if parameter not in before.parameters]
    print("kernel advice taken:", *added, f"initramfs{after.initramfs.suffix}")
