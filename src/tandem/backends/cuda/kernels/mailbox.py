"""The GPU's side of the handshake in `csrc/runner.h`, through host memory that it has mapped."""

import triton
import triton.language as tl

from tandem.backends.cuda.kernels.common import start_next_kernel, wait_for_inputs

MAX_LAYERS = tl.constexpr(4096)
FAILED = tl.constexpr(1)
"""The word after the first row's flag. Once it is set, no kernel waits any more."""
PACE = tl.constexpr(2)
"""The word of a request's last row in which the host notes its seconds for an expert."""


@triton.jit
def _fence():
    """Orders this thread's loads and stores, as the host sees them."""
    tl.inline_asm_elementwise("fence.acq_rel.sys; mov.b32 $0, 0;", "=r", [], tl.int32, False, 1)


@triton.jit
def raise_flag(row, layer):
    """In a grid with a block for each row. One thread stores, after all have stored the row."""
    _fence()
    tl.debug_barrier()
    tl.store(row.to(tl.pointer_type(tl.int32)), tl.num_programs(0) * MAX_LAYERS + layer)
    _fence()


@triton.jit(do_not_specialize=["rows"])
def await_kernel(mailbox, paces, rows, PATIENCE: tl.constexpr, CHAINED: tl.constexpr):
    """Ends when the host has answered, or after `PATIENCE` nanoseconds for every 256 rows.

    One warp, which also copies the host's pace: reads of one line over the link take turns, at a
    microsecond each. It polls while the kernel before it runs, which must not be the one that asks.
    """
    start_next_kernel(CHAINED)
    words, last = mailbox[0].to(tl.pointer_type(tl.int32)), tl.cast(rows - 1, tl.int64)
    tl.store(paces + last, tl.load(mailbox[0] + last * mailbox[1] + PACE, volatile=True))
    deadline = tl.extra.cuda.globaltimer() + (last // 256 + 1) * PATIENCE
    waiting = tl.load(words, volatile=True) != 0
    while waiting:
        late = tl.extra.cuda.globaltimer() > deadline  # Then the flag, in case this was held up.
        flag, failed = tl.load(words, volatile=True), tl.load(words + FAILED, volatile=True)
        tl.store(words + FAILED, 1, late & (flag != 0))
        waiting = (flag != 0) & (failed == 0) & ~late
    _fence()
    wait_for_inputs(CHAINED)


@triton.jit
def read_result(mailbox, token, n, inside):
    """After `await_kernel`."""
    row = mailbox[0] + token.to(tl.int64) * mailbox[1]
    return tl.load(row + mailbox[4] + n, inside, 0.0, volatile=True)
