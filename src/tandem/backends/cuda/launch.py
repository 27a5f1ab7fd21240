"""Launching kernels, and compiling all of them at once beforehand."""

import gc
import sys
import threading
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
import triton

from tandem.host import usable_cores

_of_thread = threading.local()


@dataclass(frozen=True)
class Gpu:
    device: torch.device
    name: str
    processors: int
    hopper: bool
    """Has dependent launch and bulk copies, and the shared memory that Hopper's tiles assume."""
    fp8: bool = False
    """Has FP8 tensor cores."""
    scaled_mm: bool = False
    """torch multiplies on them with a scale for each row. From sm_110 on, some releases hand that
    to a cuBLAS that refuses it."""

    @classmethod
    def open(cls, name: str, hopper_features: bool = True) -> "Gpu":
        index = torch.device(name).index
        device = torch.device("cuda", torch.cuda.current_device() if index is None else index)
        torch.cuda.set_device(device)
        found = torch.cuda.get_device_properties(device)
        hopper = hopper_features and found.major == 9
        fp8 = hopper_features and (found.major, found.minor) >= (8, 9)
        return cls(
            device, found.name, found.multi_processor_count, hopper, fp8, fp8 and found.major <= 10
        )

    def upload(self, array: np.ndarray, into: torch.Tensor | None = None) -> torch.Tensor:
        """Never blocks: torch keeps each pinned staging buffer until its copy is done."""
        staged = torch.from_numpy(array).pin_memory()
        if into is None:
            return staged.to(self.device, non_blocking=True)
        return into[: len(array)].copy_(staged, non_blocking=True)


class Launcher:
    """Every kernel takes `CHAINED`, and calls `wait_for_inputs` before it touches a buffer.

    On Hopper a chained kernel starts while the one before still runs, which hides its launch.
    """

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self._compiling: dict[Hashable, Any] | None = None

    @property
    def runs(self) -> bool:
        return self._compiling is None

    def __call__(
        self, kernel: Any, grid: tuple[int, ...], *args: Any, first: bool = False, **meta: Any
    ) -> None:
        """A `first` kernel starts only when all earlier work is done, so that the kernels chained
        after it may read that work's results without waiting."""
        # Triton is slow to find that it is compiling a variant already, and most layers are alike.
        variant = None if self.runs else _variant((kernel, first, args, *meta.items()))
        if self._compiling and variant in self._compiling:
            return
        compiled = kernel.run(
            *args,
            grid=grid,
            warmup=not self.runs,
            CHAINED=self.gpu.hopper,
            launch_pdl=self.gpu.hopper and not first,
            enable_fp_fusion=False,
            **meta,
        )
        if self._compiling is not None:
            self._compiling[variant] = compiled

    @contextmanager
    def compile_only(self) -> Iterator[None]:
        """Launches inside run nothing. Their kernels are compiled and loaded, on all cores."""
        kernels: dict[Hashable, Any] = {}
        self._compiling = kernels
        try:
            with _parsing_in_threads(), ThreadPoolExecutor(usable_cores()) as pool:
                with triton.AsyncCompileMode(pool):
                    yield
                distinct = {id(kernel): kernel for kernel in kernels.values()}
                done = [k.result() if hasattr(k, "result") else k for k in distinct.values()]
                self._load(done, pool)
        finally:
            self._compiling = None

    def _load(self, kernels: list[Any], pool: ThreadPoolExecutor) -> None:
        """A kernel's C launcher is as slow to build as the kernel, so all cores fill that cache.

        Only this thread then loads them. Their modules share one name, so a thread that loads one
        beside another can be handed the other's function.
        """
        build = triton.runtime.driver.active.launcher_cls
        unloaded = {kernel.hash: kernel for kernel in kernels if kernel.module is None}.values()
        list(pool.map(lambda kernel: build(kernel.src, kernel.metadata), unloaded))
        for kernel in kernels:
            with suppress(triton.OutOfResources):  # Raised again if it is ever launched.
                kernel.run  # noqa: B018


def _variant(argument: Any) -> Hashable:
    """All that a compiled kernel can depend on."""
    if isinstance(argument, tuple):
        return tuple(map(_variant, argument))
    if isinstance(argument, torch.Tensor):
        return argument.dtype, argument.data_ptr() % 16
    if hasattr(argument, "block_shape"):  # Triton's or Gluon's description for bulk copies.
        return argument.base.dtype, *argument.block_shape
    return repr(argument)


@contextmanager
def _parsing_in_threads() -> Iterator[None]:
    """In Python 3.11, `ast.parse` fails if a finalizer lets another thread parse in its middle."""
    pausing = sys.version_info < (3, 12) and gc.isenabled()
    if pausing:
        gc.disable()
    try:
        yield
    finally:
        if pausing:
            gc.enable()


def capture_stream(device: torch.device) -> torch.cuda.Stream:
    """Always the same, since cuBLAS never frees its workspace for a stream that it has met."""
    streams = vars(_of_thread).setdefault("streams", {})
    if device not in streams:
        streams[device] = torch.cuda.Stream()
    return streams[device]


def capture_graph(run: Any, stream: torch.cuda.Stream) -> torch.cuda.CUDAGraph:
    """Unlike `torch.cuda.graph`, neither synchronises nor collects garbage, which cost start-up."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        graph.capture_begin(capture_error_mode="relaxed")
        try:
            run()
        finally:
            graph.capture_end()
    return graph


def time_replays(*graphs: torch.cuda.CUDAGraph) -> float:
    """Seconds for them in turn, as the median of three rounds after a first."""
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(4)]
    for mark in marks:
        for graph in graphs:
            graph.replay()
        mark.record()
    marks[-1].synchronize()
    return sorted(start.elapsed_time(end) for start, end in pairwise(marks))[1] / 1e3


def download(tensor: torch.Tensor) -> Callable[[], np.ndarray]:
    """Starts a copy to pinned memory, and returns the function that waits for it."""
    copy, done = tensor.to("cpu", non_blocking=True, copy=True), torch.cuda.Event()
    done.record()

    def wait() -> np.ndarray:
        done.synchronize()
        return copy.numpy()

    return wait
