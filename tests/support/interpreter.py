"""A pytest plugin that runs the CUDA backend in Triton's interpreter, where there is no GPU.

    pytest -p tests.support.interpreter -k cuda tests/backends/test_nodes.py

It checks indices and arithmetic. Blocks run one after another, so it cannot show a race. A script
imports it before anything imports Triton.
"""

import contextlib
import os
import sys
import time
from unittest.mock import Mock

assert "triton" not in sys.modules, "Triton chooses its interpreter when it is imported"
os.environ["TRITON_INTERPRET"] = "1"

import ml_dtypes  # noqa: E402
import numpy as np  # noqa: E402
import torch  # noqa: E402
import triton.language as tl  # noqa: E402
from triton.runtime import interpreter  # noqa: E402
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle  # noqa: E402

from tandem.backends import choose  # noqa: E402
from tandem.backends.cuda.kernels import common  # noqa: E402
from tests.support.assembly import run_assembly  # noqa: E402

PROCESSORS = 4
"""Grids grow with them, and every block takes milliseconds."""


def _floats(handle):
    if handle.dtype.scalar == tl.bfloat16:
        return (handle.data.astype(np.uint32) << 16).view(np.float32)
    if handle.dtype.scalar == tl.float8e4nv:
        return handle.data.view(ml_dtypes.float8_e4m3fn).astype(np.float32)
    return handle.data


def _bfloat16(values):
    return TensorHandle(values.astype(ml_dtypes.bfloat16).view(np.uint16), tl.bfloat16)


def _cast(self, source, to, plain=InterpreterBuilder.cast_impl):
    """Triton's own truncates, where a GPU rounds."""
    if to.scalar == tl.bfloat16:
        return _bfloat16(_floats(source))
    if source.dtype.scalar == tl.bfloat16:
        source = TensorHandle(_floats(source), tl.float32)
    return plain(self, source, to)


def _binary(self, a, b, operation, plain=InterpreterBuilder.binary_op):
    """Triton's own takes BF16 for integers, and gives a comparison its operands' type."""
    wide = (TensorHandle(_floats(x), tl.float32) if x.dtype == tl.bfloat16 else x for x in (a, b))
    result = plain(self, *wide, operation)
    if result.data.dtype == bool:
        return TensorHandle(result.data, tl.int1)
    return _bfloat16(result.data) if a.dtype == tl.bfloat16 else result


def _dot(self, a, b, total, *precision):
    """In float64, so that like a GPU's it does not depend on the tile's shape."""
    product = _floats(a).astype(np.float64) @ _floats(b).astype(np.float64)
    return TensorHandle((product + total.data).astype(total.data.dtype), total.dtype.scalar)


def _constant(cls, value=None):
    """A constant times a tensor would be a constant, and a constant None would not be None."""
    return value if value is None or isinstance(value, tl.tensor) else object.__new__(cls)


def _widen(values):
    if values.dtype != tl.uint8:
        return values
    handle = _bfloat16(values.handle.data.view(ml_dtypes.float8_e4m3fn))
    return tl.tensor(handle, tl.block_type(tl.bfloat16, values.shape))


InterpreterBuilder.cast_impl, InterpreterBuilder.binary_op = _cast, _binary
InterpreterBuilder.create_dot = _dot
InterpreterBuilder.create_inline_asm = run_assembly
tl.constexpr.__new__ = _constant
common.widen = _widen
tl.extra.cuda.num_warps = lambda: 4
tl.extra.cuda.globaltimer = lambda: tl.full([], time.monotonic_ns(), tl.int64)
# Triton would patch its language again at every call, and check every integer for overflow.
interpreter.InterpretedFunction.__call__ = lambda self, *a, **k: self.rewrite()(*a, **k)
interpreter._patch_lang(tl.standard.sum.fn)
interpreter._patch_lang(common.ordered.fn)
interpreter._patch_lang = lambda function: interpreter._LangPatchScope()
tl.tensor.__index__ = lambda self: self.handle.data.item()  # Triton 3.6's fails with new NumPy.
interpreter.interpreter_builder.options = interpreter.InterpreterOptions(sanitize_overflow=False)

from tandem.backends.cuda import launch, program  # noqa: E402


class _Nothing:
    """A stream, an event or a call that has nothing to wait for."""

    def __init__(self, *args, **kwargs):
        pass

    def __getattr__(self, name):
        return lambda *args: True


def _open(name, hopper_features=True):
    return launch.Gpu(torch.device("cpu"), "interpreter", PROCESSORS, hopper=False)


def _upload(self, array, into=None):
    values = torch.from_numpy(array)
    return values.clone() if into is None else into[: len(array)].copy_(values)


def _launch(self, kernel, grid, *args, first=False, **meta):
    if self.runs:
        with np.errstate(all="ignore"):
            kernel[grid](*args, CHAINED=False, **meta)


def _matmul(a, b, *, out, out_dtype=None):
    out.copy_(a.double() @ b.double())


launch.Gpu.open, launch.Gpu.upload, launch.Launcher.__call__ = _open, _upload, _launch
launch.Launcher._load = program.CudaProgram.warm_up = lambda *args: None
program.capture_graph = lambda run, stream: Mock(replay=run)
choose._cuda_problem = lambda name: None
torch.mm = _matmul
torch.cuda.cudart = lambda: Mock(cudaHostRegister=lambda *args: 0)
torch.cuda.mem_get_info = lambda *args: (2**32, 2**32)
torch.cuda.stream = torch.cuda.nvtx.range = contextlib.nullcontext
for name in ("set_device", "synchronize", "empty_cache", "Stream", "Event", "current_stream"):
    setattr(torch.cuda, name, type(name, (_Nothing,), {}))
