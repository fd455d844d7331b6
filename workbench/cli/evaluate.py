"""The evaluate command."""

import argparse
import json

from workbench.cli.common import (
    COLUMN,
    DEVICE,
    MEMORY,
    MODEL,
    TEXT,
    Commands,
    command,
    given,
    size,
    texts,
    window_count,
)
from workbench.core.errors import InputError


def add_command(commands: Commands) -> None:
    add = command(
        commands, "evaluate", _evaluate, "score a model, alone or against a reference"
    ).add_argument
    add("model", metavar="MODEL", help=MODEL)
    add("--reference", metavar="MODEL", help="adds KL and top-1 agreement, or a task's flips")
    add("--versus", metavar="MODEL", help="score this one too, and say which is better")
    add("--task", metavar="FILE", help="in place of texts: JSONL with query, choices and gold")
    add(
        "--answers-only",
        action="store_true",
        default=argparse.SUPPRESS,
        help="of chats, score only what the assistant says",
    )
    add("--text", action="append", metavar="FILE", help=TEXT)
    add("--column", action="append", metavar="NAME", help=COLUMN)
    add("--window", type=int, metavar="TOKENS", help="default: 512, or the model's context")
    add(
        "--windows",
        type=window_count,
        default=argparse.SUPPRESS,
        metavar="N",
        help="per text, or all; default: 4",
    )
    add("--stride", type=int, metavar="TOKENS", help="between windows; default: no overlap")
    add("--memory", type=size, help=MEMORY)
    add("--device", help=DEVICE)
    add("--json", action="store_true", help="print the result as JSON")


def _evaluate(arguments: argparse.Namespace) -> None:
    names = ("text", "column", "window", "stride")
    options = given(arguments, *names) | {
        name: getattr(arguments, name) for name in ("windows", "answers_only") if name in arguments
    }
    if arguments.task is not None:
        if flag := next(iter(options), ""):
            raise InputError(f"--{flag.replace('_', '-')} is for texts, and not for --task")
        _evaluate_task(arguments)
        return
    from workbench import models

    options.pop("column", None)
    options |= given(arguments, "memory", "device") | {
        "text": texts(arguments.text, arguments.column)
    }
    if arguments.versus is not None:
        models.open_checkpoint(arguments.versus)  # a wrong name should not wait for the first score
    result = models.evaluate(arguments.model, arguments.reference, **options)
    if arguments.versus is None:
        print(result.to_json() if arguments.json else result)
        return
    other = models.evaluate(arguments.versus, arguments.reference, **options)
    table, verdict = result.minus(other), result.verdict(other)
    if arguments.json:
        record = json.loads(result.to_json()) | {"versus": json.loads(other.to_json())}
        record["differences"] = json.loads(table.to_json(orient="records", double_precision=15))
        print(json.dumps({"verdict": verdict, **record}, indent=2))
    else:
        title = f"{result.model} (first) minus {other.model} (second), on the same tokens"
        differences = table.to_string(index=False, float_format="{:.4g}".format)
        print("\n".join(verdict), result, other, title, differences, sep="\n\n")


def _evaluate_task(arguments: argparse.Namespace) -> None:
    from workbench import models

    options = given(arguments, "reference", "versus", "memory", "device")
    result = models.evaluate_task(arguments.model, arguments.task, **options)
    print(result.to_json() if arguments.json else result)
