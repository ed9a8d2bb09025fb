"""What the system offers: cores, memory, signals, compression, checksums."""

import bz2
import ctypes
import gzip
import json
import lzma
import math
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import IO, Any, NamedTuple, cast

import xxhash

from nce_lm.base.errors import ConfigError

COMPRESSED = ".gz", ".bz2", ".xz", ".zst", ".zstd"

_ROOT = Path("/")
_OTHER_GPUS = "/dev/kfd", "/dev/dxg", "/dev/nvmap"
_PLACE_VARIABLES = "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"


class Place(NamedTuple):
    """Which of a job's processes this one is."""

    rank: int = 0
    ranks: int = 1
    local_rank: int = 0  # on this machine
    local_ranks: int = 1


ALONE = Place()


def find_place() -> Place:
    """As torchrun gave it."""
    if not all(name in os.environ for name in _PLACE_VARIABLES):
        return ALONE
    values = [os.environ[name] for name in _PLACE_VARIABLES]
    if all(map(str.isdecimal, values)):
        place = Place(*map(int, values))
        if place.rank < place.ranks and place.local_rank < place.local_ranks:
            return place
    given = ", ".join(map("{}={}".format, _PLACE_VARIABLES, values))
    raise ConfigError(f"{given} describe no rank. Unset them, or start the job with torchrun.")


def allowed_cores(root: Path = _ROOT) -> int:
    """The cores in the affinity mask, capped by any cgroup quota."""
    if hasattr(os, "sched_getaffinity"):
        limits = [len(os.sched_getaffinity(0))]
    else:
        limits = [os.cpu_count() or 1]
    for group in _control_groups(root, "cpu"):
        match _numbers(group, "cpu.max") or _numbers(
            group, "cpu.cfs_quota_us", "cpu.cfs_period_us"
        ):
            case [quota, period] if quota > 0:
                limits.append(math.ceil(quota / period))
    return min(limits)


def allowed_memory(root: Path = _ROOT) -> int:
    """Physical memory in bytes, capped by any cgroup limit."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for group in _control_groups(root, "memory"):
        limits += _numbers(group, "memory.max") + _numbers(group, "memory.limit_in_bytes")
    return min(limits)


def seconds_kept_waiting(root: Path = _ROOT) -> float:
    """How long the main thread has been ready to run with no core to run on; 0 if not known."""
    return sum(_numbers(root / "proc/self", "schedstat")[1:2]) / 1e9


def may_use_gpu(device: str) -> bool:
    """Under that --device. `auto` takes any kind that torch could: NVIDIA's, AMD's, or WSL's."""
    if device != "auto":
        return device != "cpu"
    is_there = has_nvidia_gpu() or (not _hides_gpus() and any(map(os.path.exists, _OTHER_GPUS)))
    return is_there and find_spec("torch") is not None


def has_nvidia_gpu() -> bool:
    return not _hides_gpus() and any(Path("/dev").glob("nvidia[0-9]*"))


def _hides_gpus() -> bool:
    return os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")


@contextmanager
def tuned_for(threads: int) -> Iterator[None]:
    """Sizes the tokenizers library's pool, and stops glibc from returning a step's buffers to the
    system, to be faulted in again. The second lasts.
    """
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        trim_threshold, mmap_threshold = -1, -3
        mallopt(trim_threshold, 256 << 20)
        mallopt(mmap_threshold, 32 << 20)
    with ExitStack() as stack:
        if "RAYON_NUM_THREADS" not in os.environ:
            os.environ["RAYON_NUM_THREADS"] = str(threads)
            stack.callback(os.environ.pop, "RAYON_NUM_THREADS", None)
        yield


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroup folders, version 1 or 2, and their ancestors, which bind it too."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for membership in memberships:
        _, controllers, name = membership.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            group = Path(name.lstrip("/"))
            yield from (mount / folder for folder in (group, *group.parents))


def _numbers(folder: Path, *names: str) -> list[int]:
    """The integers in those files: none if one is absent or says "max"."""
    try:
        return [int(word) for name in names for word in (folder / name).read_text().split()]
    except (OSError, ValueError):
        return []


@contextmanager
def on_stop_signal(handle: Callable[[int], None]) -> Iterator[None]:
    """Calls `handle` with the number of any signal that asks the program to stop meanwhile."""
    numbers = [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
        numbers.append(signal.SIGHUP)
    if threading.current_thread() is not threading.main_thread():
        numbers = []
    before = {number: signal.signal(number, lambda n, _: handle(n)) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def cache_folder() -> Path:
    if chosen := os.environ.get("NCE_LM_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "nce-lm"


def compressing(path: Path, ending: str) -> IO[bytes]:
    """Opens it to be written, compressed as that ending of a name says."""
    match ending.lower():
        case ".zip" | ".7z" | ".lz4":
            raise ConfigError(f"cannot write {ending}. Use .gz, .bz2, .xz or .zst.")
        case ".gz":
            return cast(IO[bytes], gzip.GzipFile(path, "wb", compresslevel=3, mtime=0))
        case ".bz2":
            return bz2.open(path, "wb")
        case ".xz":
            return lzma.open(path, "wb", preset=1)
        case ".zst" | ".zstd":
            return cast(IO[bytes], zstd().open(path, "wb"))
    return path.open("wb")


def zstd() -> Any:
    return import_module("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd")


def as_json(value: Any) -> str:
    return json.dumps(value, indent=2, allow_nan=False) + "\n"


def checksum_of(parts: Iterable[bytes | memoryview]) -> str:
    digest = xxhash.xxh3_64()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return checksum_of(iter(partial(file.read, 1 << 20), b""))
