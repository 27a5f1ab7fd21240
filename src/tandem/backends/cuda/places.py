"""Each token's KV slots and rotations, which a step's first kernel finds once for all layers."""

from typing import Any

import torch
import triton.language as tl

from tandem.backends.backend import Limits
from tandem.backends.cuda.rows import Rows
from tandem.backends.pages import PageLayout
from tandem.graph import nodes


class Places:
    def __init__(self, layout: PageLayout, rows: Rows, limits: Limits) -> None:
        device, tokens = rows.data.device, limits.step_tokens
        self.slots = [
            torch.zeros(tokens, dtype=torch.int32, device=device) for _ in range(layout.kv_tables)
        ]
        """For each KV table. They are negative for padding."""
        self.lags = torch.zeros(tokens, dtype=torch.int32, device=device)
        """Of each token's rotary position behind its own, which images can cause."""
        ropes = dict.fromkeys((node.spec.rope, node.spec.head_dim) for node in layout.kv)
        self._rotations = {rope: torch.zeros(tokens, rope[1], device=device) for rope in ropes}
        tables = (torch.from_numpy(rope.table(limits.context)).to(device) for rope, _ in ropes)
        self.arguments: dict[str, Any] = {
            "lags": self.lags,
            "ropes": tuple((table, tl.constexpr(2 * table.shape[1])) for table in tables),
            "rotations": tuple(
                (own, tl.constexpr(own.shape[1])) for own in self._rotations.values()
            ),
            "slots": tuple(zip(self.slots, map(tl.constexpr, rows.tables_at), strict=False)),
        }
        """For `embed_kernel`."""

    def rotations(self, spec: nodes.AttentionSpec) -> torch.Tensor:
        return self._rotations[spec.rope, spec.head_dim]
