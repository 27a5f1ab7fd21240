"""Launches the sampling kernels, and owns their buffers."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
import triton

from tandem.backends.backend import Limits, LogitPositions, Scores
from tandem.backends.cuda import layout
from tandem.backends.cuda.kernels import sampling
from tandem.backends.cuda.launch import Launcher
from tandem.backends.cuda.rows import Rows
from tandem.backends.cuda.workspace import Workspace
from tandem.messages import MAX_TOP_LOGPROBS


class Sampler:
    def __init__(
        self,
        launch: Launcher,
        workspace: Workspace,
        vocab_size: int,
        limits: Limits,
        rows: Rows,
        step: torch.Tensor,
    ) -> None:
        self._launch, self._rows = launch, rows
        self._all_ids, self._vocab = vocab_size, limits.sampled_vocab
        self._stride = triton.cdiv(vocab_size, 32) * 32
        self._blocks = triton.cdiv(self._vocab, sampling.BLOCK.value)

        def for_each(*shape: int, dtype: torch.dtype = torch.int32) -> torch.Tensor:
            return torch.zeros(limits.logit_rows, *shape, dtype=dtype, device=launch.gpu.device)

        self.positions = for_each(layout.POSITION_FIELDS.value) - 1
        # The logits come last, clear of the raw sums that the head's matmul may make them from.
        widths = self._stride, max(self._stride // 128 * 32, sampling.BLOCK.value), self._stride
        self._adjusted, self._scratch, self.logits = workspace.take(
            *((torch.float32, limits.logit_rows, width) for width in widths)
        )
        self.token_ids, self.replaced = for_each(), for_each()
        self._masks = for_each(self._stride // 32)
        self._cutoffs = for_each(dtype=torch.float32)
        self._processed = for_each()
        self._leaders = for_each(self._blocks, dtype=torch.int64)
        self._scores = for_each(2 * (MAX_TOP_LOGPROBS + 1)).flatten()
        self._batch = self.positions, step, rows.data, rows.stride
        self._last_positions = b""

    def begin(
        self, positions: LogitPositions, padded: int, masks: Mapping[int, np.ndarray]
    ) -> None:
        words = np.full((padded, layout.POSITION_FIELDS.value), -1, np.int32)
        words[: len(positions.indices), 0] = positions.indices
        if masks:
            words[list(masks), 1] = range(len(masks))
            stacked = np.zeros((len(masks), self._masks.shape[1]), np.int32)
            for line, mask in zip(stacked, masks.values(), strict=True):
                line[: len(mask)] = mask
            self._launch.gpu.upload(stacked, self._masks)
        # While a batch only decodes its positions stay, and a copy would part two graphs.
        if words.tobytes() != self._last_positions:
            self._last_positions = words.tobytes()
            self._launch.gpu.upload(words, self.positions)

    def to_move(self, count: int) -> tuple[torch.Tensor, np.ndarray]:
        """After `begin`: its words, and where the first so many indices are among them."""
        self._last_positions = b""
        return self.positions.view(-1), np.arange(count) * layout.POSITION_FIELDS.value

    def draw(self, count: int) -> None:
        launch, batch, tokens_at, vocab = (
            self._launch,
            self._batch,
            self._rows.tokens_at,
            self._vocab,
        )
        logits = self.logits, self._adjusted, self._stride
        masks = self._masks, self._masks.stride(0)
        cutoffs, leaders, blocks = self._cutoffs, self._leaders, self._blocks
        grid = (count,)
        launch(sampling.adjust_kernel, grid, batch, tokens_at, *logits, *masks, vocab, num_warps=16)
        launch(
            sampling.cutoff_kernel,
            grid,
            batch,
            *logits,
            self._scratch,
            self._scratch.stride(0),
            cutoffs,
            vocab,
            num_warps=16,
        )
        launch(
            sampling.draw_kernel,
            (count, blocks),
            batch,
            *logits,
            cutoffs,
            leaders,
            vocab,
            num_warps=8,
        )
        launch(
            sampling.choose_kernel,
            grid,
            batch,
            tokens_at,
            leaders,
            self.token_ids,
            self.replaced,
            BLOCKS=blocks,
            num_warps=1,
        )

    def process(self, count: int, numbers: Sequence[int]) -> None:
        """After `draw`: overwrites these positions' logits with what they were drawn from."""
        if self._launch.runs:
            self._launch.gpu.upload(
                np.isin(range(count), numbers).astype(np.int32), self._processed
            )
        self._launch(
            sampling.process_kernel,
            (count, triton.cdiv(self._all_ids, sampling.BLOCK.value)),
            self._batch,
            self.logits,
            self._adjusted,
            self._stride,
            self._cutoffs,
            self._processed,
            self._vocab,
            num_warps=8,
            first=True,
        )

    def score(self, count: int, top: int) -> torch.Tensor:
        """What `read_scores` takes, once it is on the host."""
        top = min(top, self._vocab)
        self._launch(
            sampling.score_kernel,
            (count,),
            self._batch,
            self._rows.tokens_at,
            self.logits,
            self._stride,
            self._scores,
            top,
            self._all_ids,
            self._vocab,
            PER_LANE=triton.next_power_of_2(self._blocks),
            num_warps=16,
            first=True,
        )
        return self._scores[: count * 2 * (top + 1)].view(count, top + 1, 2)


def read_scores(words: np.ndarray) -> Scores:
    logprobs, integers = words[..., 0].view(np.float32), words[..., 1]
    return Scores(logprobs[:, 0], integers[:, 0], integers[:, 1:], logprobs[:, 1:])
