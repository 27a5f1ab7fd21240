"""The `tandem` command: one file per subcommand."""

from tandem.cli.app import main

__all__ = ["main"]
