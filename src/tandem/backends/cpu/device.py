"""The compiled extension, and the instruction set and threads that it runs on."""

import importlib
import os
from typing import Any

from tandem import host
from tandem.errors import OptionError

try:
    native: Any = importlib.import_module("tandem.backends.cpu._native")
except ImportError as error:
    raise OptionError(
        f"the CPU kernels cannot be loaded ({error}); build them with `pip install .`, "
        "which needs a C++ compiler"
    ) from None

INSTRUCTION_SET_VARIABLE = "TANDEM_CPU_ISA"


def instruction_set() -> str:
    available = native.instruction_sets()
    name = os.environ.get(INSTRUCTION_SET_VARIABLE) or available[-1]
    if name not in available:
        raise OptionError(
            f"{INSTRUCTION_SET_VARIABLE} is {name!r}, but this processor runs only "
            + ", ".join(available)
        )
    return name


def open_device(threads: int | None) -> Any:
    threads = min(threads or host.usable_cores(), native.MAX_THREADS)
    return native.Device(instruction_set(), threads)
