"""How deeply a JSON value nests."""

from typing import Any


def nests_deeper(value: Any, limit: int) -> bool:
    """Level by level, so that no input can exhaust the stack."""
    level = [value]
    for _ in range(limit):
        level = [
            child
            for parent in level
            if isinstance(parent, dict | list)
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, dict | list)
        ]
        if not level:
            return False
    return True
