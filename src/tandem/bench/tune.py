"""`tandem bench tune`: measures the matmul kernels for a model's shapes on this GPU."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path

from tandem.backends.backend import Limits
from tandem.backends.capabilities import CUDA
from tandem.backends.choose import choose_device
from tandem.errors import OptionError
from tandem.models.model import Model
from tandem.options import EngineOptions

Progress = Callable[[str, int], AbstractContextManager[Callable[[int], None]]]
_BYTES_PAST_ANY_CACHE = 4 * 10**8


def tune_model(options: EngineOptions, progress: Progress) -> Path:
    """Needs a config or a GGUF file. Returns the file that later starts on this GPU will read."""
    device = choose_device(options.device)
    if device.kind is not CUDA:
        raise OptionError(f"only the CUDA kernels are tuned, and the device is {device.name!r}")
    from tandem.backends.cuda import tiles, tuning
    from tandem.backends.cuda.backend import CudaBackend

    model = Model.open(replace(options, load_format="dummy"))
    config = model.config
    matrices = (t.size for t, role in model.graph().weights.items() if role == "matrix")
    enough = math.ceil(_BYTES_PAST_ANY_CACHE * config.num_hidden_layers / sum(matrices))
    graph = model.first_layers(min(1 + max(enough, 2), config.num_hidden_layers))
    if model.checkpoint.metadata:  # Only its tensors tell their types, which differ between layers.
        graph = Model.open(options).graph()
    limits = Limits(
        rows=256,
        logit_rows=256,
        step_tokens=tiles.ROW_CLASSES[-1],
        context=32,
        sampled_vocab=config.vocab_size,
    )
    options = replace(options, enforce_eager=True, deterministic=False)
    CUDA.check(options, [graph])
    backend = CudaBackend(device.name, [graph], limits, options)
    file = tiles.table_output(tiles.tuned_file(backend.launch.gpu)).path
    lengths = backend.layout.table_lengths(backend.kv_dtype, limits.context)
    [program] = backend.compile(limits.rows * sum(lengths))

    with progress("Row counts", len(tiles.ROW_CLASSES)) as advance:
        measured = tuning.tune(backend, program, limits, lambda: advance(1))
    tiles.write_table(file, tiles.read_table(file, backend.launch.gpu.fp8) | measured)
    return file
