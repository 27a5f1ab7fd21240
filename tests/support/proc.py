"""Linux's files about processes and threads, any of which may end while it is being read."""

from pathlib import Path


def read_proc(pid, name):
    """Empty once that process or thread has ended."""
    try:
        return Path(f"/proc/{pid}/{name}").read_text(errors="replace")
    except (FileNotFoundError, ProcessLookupError):
        return ""
