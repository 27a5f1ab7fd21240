"""`tandem list`, `tandem pull` and `tandem show`"""

import json
import re
from collections.abc import Sequence
from dataclasses import asdict, fields
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tandem.cli.flags import with_model_flags
from tandem.cli.plan import JsonFlag
from tandem.errors import OptionError, TandemError
from tandem.options import EngineOptions
from tandem.units import format_amount

if TYPE_CHECKING:
    from tandem.api.budget import Budget
    from tandem.api.settings import FrontOptions
    from tandem.models.model import Model

_FLAGS = {field.name for field in fields(EngineOptions)} | {"model_flag"}
_FLAGS -= {"threads", "enforce_eager", "scheduling_policy", "enable_prefix_caching"}


@partial(with_model_flags, only=_FLAGS)
def list_models(
    models: Annotated[list[str], typer.Argument(help="Only those whose names hold one of these.")],
    options: dict[str, Any],
    as_json: JsonFlag = False,
) -> None:
    """List the models in the hub's cache and Ollama's store, and whether each runs and fits."""
    from tandem.api.settings import split_options
    from tandem.checkpoints.catalog import local_models
    from tandem.checkpoints.hub import NO_DOWNLOAD
    from tandem.models.model import Model

    shared = split_options("", options)[0]
    budget, rows = _budget(shared), []
    for name, path in local_models(shared.download_dir).items():
        if models and not any(part.lower() in name.lower() for part in models):
            continue
        row: dict[str, Any] = {"name": name, "path": str(path), "runs": False}
        engine, front = split_options(name, options)
        try:
            row |= _facts(Model.open(engine, NO_DOWNLOAD), engine, front, budget)
        except TandemError as error:
            row["problem"] = str(error)
        rows.append(row)
    if as_json:
        print(json.dumps(rows, indent=2))
    elif rows:
        _print_table([("NAME", "SIZE", "FAMILY", "TYPE", "RUNS"), *map(_cells, rows)])
    else:
        print("No models are here. Try `tandem pull HuggingFaceTB/SmolLM2-360M-Instruct`.")


@partial(with_model_flags, only={*_FLAGS, "tokenizer", "skip_tokenizer_init"})
def show(model: str, options: dict[str, Any], as_json: JsonFlag = False) -> None:
    """Show what a model is and can do, and whether it fits. No weights are downloaded."""
    from tandem.api.description import capabilities
    from tandem.api.front_model import FrontModel
    from tandem.api.settings import split_options
    from tandem.checkpoints.hub import NO_WEIGHTS
    from tandem.models.model import Model

    engine, front = split_options(model, options)
    opened = Model.open(engine, NO_WEIGHTS)
    facts: dict[str, Any] = {"name": model} | _facts(opened, engine, front, _budget(engine))
    text, modelfile = FrontModel(engine, front, opened), opened.checkpoint.modelfile
    facts |= {"capabilities": capabilities(text), "defaults": text.sampling_defaults}
    facts |= {"system": modelfile.system, "notes": modelfile.notes}
    if as_json:
        print(json.dumps(facts, indent=2))
        return
    defaults = (f"{name} {value!r}" for name, value in facts["defaults"].items())
    lines = [
        ("Model", model),
        ("Family", f"{facts['family']}, {facts['parameter_size']} parameters"),
        (
            "Weights",
            f"{format_amount(facts['size'], 'B')} of {facts['weight_type']} {facts['format']}",
        ),
        ("Trained for", f"{facts['context']:,} tokens"),
        ("Can do", ", ".join(facts["capabilities"])),
        ("Defaults", ", ".join(defaults)),
        ("System", " ".join(modelfile.system.split())),
        ("Runs", _verdict(facts)),
        ("Among others", _among_others(facts)),
        *(("Note", note) for note in modelfile.notes),
    ]
    _print_table([line for line in lines if line[1]])


@partial(with_model_flags, only=_FLAGS)
def pull(
    model: str,
    options: dict[str, Any],
    force: Annotated[bool, typer.Option("--force", help="Even if it does not fit here.")] = False,
) -> None:
    """Download a model from the Hugging Face hub, or continue a download that was cut off."""
    from tandem.api.front_model import open_to_run
    from tandem.api.settings import split_options
    from tandem.models.model import Model

    engine, front = split_options(model, options)
    budget = _budget(engine)
    try:
        opened = Model.open(engine) if force else open_to_run(engine, front, budget)
        if not force and not opened.checkpoint.has_weights():
            _fit(opened, engine, front, budget)
    except OptionError as error:
        raise OptionError(f"{error}. --force downloads it all the same") from None
    opened.graph()
    print(f"{model} is here. Runs: {_verdict(_facts(opened, engine, front, budget))}")


def _budget(options: EngineOptions) -> "Budget":
    from tandem.api.budget import Budget

    return Budget(gpu_share=options.gpu_memory_utilization)


def _facts(
    model: "Model", engine: EngineOptions, front: "FrontOptions", budget: "Budget"
) -> dict[str, Any]:
    from tandem.api.description import Description

    description = Description.of(model)
    facts = asdict(description) | {"parameter_size": description.parameter_size}
    facts["downloaded"] = model.checkpoint.has_weights()
    try:
        return facts | {"runs": True} | _fit(model, engine, front, budget)
    except OptionError as error:
        return facts | {"runs": False, "problem": str(error).removeprefix(f"{engine.model} ")}


def _fit(
    model: "Model", engine: EngineOptions, front: "FrontOptions", budget: "Budget"
) -> dict[str, Any]:
    from tandem.api.footprint import plan_footprint, plan_layers

    layers = plan_layers(model, engine, budget)
    spread = {"layers_over": layers[0], "fitting_context": layers[1]} if layers else {}
    try:
        footprint = plan_footprint(model, engine, front.placement, budget)
    except OptionError:
        if not spread:
            raise
        return spread
    return {
        "fitting_context": footprint.context_alone,
        "gpu_experts": footprint.options.gpu_experts,
        "among_others": {"context": footprint.context, "memory": dict(footprint.sizes)},
    } | spread


def _verdict(facts: dict[str, Any]) -> str:
    if not facts["runs"]:
        return f"no: {facts['problem']}"
    when = "" if facts["downloaded"] else " once its weights are downloaded"
    if "layers_over" in facts:
        when += f", as a server's only model, over {facts['layers_over']}"
    elif facts["gpu_experts"] is not None:
        when += f", keeping {facts['gpu_experts']:.0%} of its experts on the GPU"
    return f"yes{when}, with a context of {facts['fitting_context']:,}"


def _among_others(facts: dict[str, Any]) -> str:
    if not (shared := facts.get("among_others")):
        return ""
    sizes = (f"{format_amount(size, 'B')} of {name}" for name, size in shared["memory"].items())
    return f"takes up to {' and '.join(sizes)} memory, with a context of {shared['context']:,}"


def _cells(row: dict[str, Any]) -> tuple[str, ...]:
    """The path and the list of families that an error gives are left to `show`."""
    verdict = _verdict(row)
    if "size" not in row:
        cause = re.sub(r"^no: (/.*?: )?(.*?)(; (these|the families) are: .*)?$", r"no: \2", verdict)
        return row["name"], "", "", "", cause
    return row["name"], format_amount(row["size"], "B"), row["family"], row["weight_type"], verdict


def _print_table(rows: Sequence[tuple[str, ...]]) -> None:
    """A row stays on one line, for grep, and a file's control characters stay off the screen."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        line = "  ".join(map(str.ljust, row, widths)).rstrip()
        print("".join(c if c.isprintable() else "?" for c in line))
