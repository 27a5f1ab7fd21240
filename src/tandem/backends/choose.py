"""From a `--device` string to a backend. Heavy imports happen only for the one chosen."""

import importlib
import logging
import os
import platform
import re
import sys
import timeit
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tandem import host
from tandem.backends.backend import Backend, Limits
from tandem.backends.capabilities import CPU, CUDA, PORTABLE, BackendKind
from tandem.backends.host_experts import experts_of
from tandem.errors import OptionError
from tandem.graph.graph import Graph
from tandem.options import EngineOptions

log = logging.getLogger(__name__)

_PROBE_BYTES = 1 << 28
_READ_SPEED = 0.9
"""Of a matmul, beside that of a plain read."""
_CORE_RANGE = re.compile(r"(\d{1,4})(?:-(\d{1,4}))?", re.ASCII)


class Memory(NamedTuple):
    free: int
    total: int | None = None
    """A GPU's, of which `gpu_memory_utilization` is a share. None for the host's memory."""


@dataclass(frozen=True)
class Device:
    kind: BackendKind
    name: str
    """As the backend knows it: for the portable backend, a torch device."""

    def open(self, graphs: Sequence[Graph], limits: Limits, options: EngineOptions) -> Backend:
        self.kind.check(options, graphs)
        module = importlib.import_module(f"tandem.backends.{self.kind.name}.backend")
        backend = partial(getattr(module, self.kind.class_name), self.name, graphs, limits, options)
        if not options.hosts_experts:
            return backend()
        runner = importlib.import_module("tandem.backends.cpu.runner")
        share, theirs = options.gpu_experts or 0, self.kind.on_host(options)
        return backend(runner.open_host_experts(experts_of(graphs), share, limits, theirs))

    def memory(self) -> Memory:
        if self.name.startswith(("cuda", "mps")):
            import torch

            if self.name.startswith("cuda") and torch.cuda.is_available():
                torch.cuda.empty_cache()
                return Memory(*torch.cuda.mem_get_info(self.name))
            if self.name == "mps" and torch.backends.mps.is_available():
                total = torch.mps.recommended_max_memory()
                free = total - torch.mps.driver_allocated_memory()
                return Memory(min(free, host.available_memory()), total)
        return Memory(host.available_memory())

    def bandwidth(self, threads: int | None, size: float) -> float:
        """Bytes of weights a second for one token, as measured on a part of that size."""
        if self.kind is CPU:
            probe = importlib.import_module("tandem.backends.cpu.probe")
            return probe.matmul_bandwidth(threads, size)
        count, threads = int(min(size, _PROBE_BYTES)) // 4, threads or host.usable_cores()
        if self.name.startswith("cuda") and self.memory().total:
            import torch

            parts: Any = [torch.ones(count, dtype=torch.int32, device=self.name)]
        else:
            parts = np.array_split(np.ones(max(count, threads), np.int32), threads)
        with ThreadPoolExecutor(len(parts)) as pool:
            times = timeit.repeat(lambda: [*pool.map(lambda x: int(x.max()), parts)], number=1)
        return _READ_SPEED * 4 * count / min(times)


def uses_host_cores(name: str) -> bool:
    """Whether a device computes on the CPU. It imports nothing, so `auto` is a guess."""
    if name == "auto":
        return not _sees_nvidia_gpu()
    parts = name.split("+")
    return any(part == "portable" or part.startswith(("cpu", "portable:cpu")) for part in parts)


def pinned_cores(device: str) -> tuple[int, ...]:
    if not device.startswith("cpu:"):
        return ()
    cores: set[int] = set()
    for part in device.removeprefix("cpu:").split(","):
        match = _CORE_RANGE.fullmatch(part.strip())
        if not (named := match and range(int(match[1]), int(match[2] or match[1]) + 1)):
            raise OptionError(f"device {device!r:.60} must list cores, as cpu:0-7 or cpu:0,2 do")
        cores.update(named)
    if not hasattr(os, "sched_setaffinity"):
        raise OptionError(f"device {device!r:.60}: this system cannot pin cores; use cpu")
    if missing := cores - (allowed := host.allowed_cores()):
        raise OptionError(
            f"device {device!r:.60} names core {min(missing)}, which is not among the "
            f"{len(allowed)} that this process may use ({min(allowed)} to {max(allowed)})"
        )
    return tuple(sorted(cores))


def gpu_names() -> list[str]:
    import torch

    return [f"cuda:{index}" for index in range(torch.cuda.device_count())]


def choose_device(name: str) -> Device:
    if name == "auto":
        return _best_device()
    if name == "cpu":
        return Device(CPU, name)
    if re.fullmatch(r"cuda(:\d+)?", name):
        if problem := _cuda_problem(name):
            raise OptionError(f"device {name!r} cannot be used: {problem}")
        return Device(CUDA, name)
    if name in ("mps", "portable") or name.startswith("portable:"):
        if problem := _install_problem(PORTABLE):
            raise OptionError(f"device {name!r} cannot be used: {problem}")
        return Device(PORTABLE, "cpu" if name == "portable" else name.removeprefix("portable:"))
    if "+" in name:
        raise OptionError(f"device {name!r:.60}: this needs one device, not layers over several")
    raise OptionError(
        f"unknown device {name!r}: use auto, cpu, cpu:CORES, cuda, cuda:N, mps, portable "
        "or portable:TORCH_DEVICE"
    )


def _best_device() -> Device:
    if _sees_nvidia_gpu():
        problem = _cuda_problem("cuda")
        if problem is None:
            return Device(CUDA, "cuda")
        log.warning("Running on the CPU, although there is an NVIDIA GPU: %s", problem)
    elif sys.platform == "darwin" and platform.machine() == "arm64":
        problem = _install_problem(PORTABLE)
        log.warning("Running on the CPU. For the Apple GPU, %s", problem or "pass --device mps")
    return Device(CPU, "cpu")


def _sees_nvidia_gpu() -> bool:
    # /dev/dxg is how WSL shows a GPU.
    return any(Path(node).exists() for node in ("/dev/nvidiactl", "/dev/dxg"))


def _install_problem(kind: BackendKind) -> str | None:
    if missing := kind.missing_packages():
        return f"install {' and '.join(missing)} with `pip install 'tandem-llm[{kind.extra}]'`"
    return None


def _cuda_problem(name: str) -> str | None:
    if problem := _install_problem(CUDA):
        return problem
    try:
        import torch
    except (ImportError, OSError) as error:  # As when one of its CUDA libraries is missing.
        return f"torch cannot be imported: {_first_sentence(error)}"
    if torch.version.cuda is None:
        return f"torch {torch.__version__} was built without CUDA; install a CUDA build of it"
    index, count = torch.device(name).index or 0, torch.cuda.device_count()
    if index >= count:
        return f"CUDA sees {count} GPUs; check the driver and CUDA_VISIBLE_DEVICES"
    try:
        capability = torch.cuda.get_device_capability(index)
    except RuntimeError as error:  # Counting GPUs does not start CUDA, and this does.
        return (
            f"torch's CUDA {torch.version.cuda} does not start with this NVIDIA driver: "
            f"{_first_sentence(error)}; update it, or install a torch for an older CUDA"
        )
    if capability < (8, 0):
        return f"it predates Ampere and lacks BF16; try --device portable:cuda:{index}"
    return None


def _first_sentence(error: Exception) -> str:
    return re.split(r"\. |\n", str(error).strip())[0]
