"""Reading the command line, and turning every refusal into one line."""

import logging
import sys
from typing import Annotated

import typer

import tandem
from tandem.cli import bench, chat, serve
from tandem.errors import OptionError, TandemError

# vLLM lets one of these flags take several values in a row.
_MANY_VALUED = ("--served-model-name", "--api-key")

app = typer.Typer(
    help="An LLM inference engine and server.",
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(serve.serve)
app.command()(chat.chat)
app.add_typer(bench.app, name="bench")


def _show_version(asked: bool) -> None:
    if asked:
        print(tandem.__version__)
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    pass


def normalize_arguments(arguments: list[str]) -> list[str]:
    """Underscores in flags become dashes, and `--flag a b` becomes `--flag a --flag b`."""
    result: list[str] = []
    repeating = None
    for argument in arguments:
        if argument.startswith("-"):
            name, equals, value = argument.partition("=")
            name = name.replace("_", "-")
            # Until the model is named, a further word may be the model.
            named = "--model" in result or (len(result) > 1 and not result[1].startswith("-"))
            repeating = name if name in _MANY_VALUED and named else None
            result += [name, value] if equals and name == "--model" else [name + equals + value]
        elif repeating and result[-1] != repeating:
            result += [repeating, argument]
        else:
            result.append(argument)
    return result


def main(arguments: list[str] | None = None) -> None:
    logging.basicConfig(format="%(message)s")
    logging.getLogger("tandem").setLevel(logging.INFO)
    given = normalize_arguments(sys.argv[1:] if arguments is None else arguments) or ["--help"]
    try:
        status = app(given, prog_name="tandem", standalone_mode=False)
    except TandemError as error:
        print(f"tandem: {error}", file=sys.stderr)
        status = 2 if isinstance(error, OptionError) else 1
    except typer.TyperException as error:
        print(f"tandem: {' '.join(error.format_message().split())}", file=sys.stderr)
        status = error.exit_code
    except (KeyboardInterrupt, typer.Abort):
        status = 130
    sys.exit(status or 0)
