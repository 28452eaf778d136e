"""A benchmark's file of tasks."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

from attrs import frozen

from conjure.effects.programs.keys import digest
from conjure.interpreters.config.conform import Document
from conjure.interpreters.config.forms import Filled, JsonSchema
from conjure.interpreters.config.model import problem
from conjure.interpreters.config.source import Node, read_file
from conjure.interpreters.config.spelling import quoted
from conjure.interpreters.system.text import read_text
from conjure.support import tables
from conjure.support.errors import ConfigError
from conjure.support.values import repair, schema_problem

MAX_TASKS = 10_000
MAX_LINES_BYTES = 64 << 20
_CHECKS = ("expect", "equals", "extract", "schema", "command", "judge")


@frozen
class Task:
    task: Annotated[Filled, "What to ask of the models."]
    expect: Annotated[Filled | None, "Words that the result must hold."] = None
    equals: Annotated[Any, "What the whole result must be."] = None
    extract: Annotated[Filled | None, "A regular expression. Its last match is what is checked."] = None
    schema: JsonSchema = None
    command: Annotated[Filled | None, "A confined command that must exit 0."] = None
    tests: Annotated[Filled | None, "A folder of files that the command gets and no agent sees."] = None
    judge: Annotated[Filled | None, "The criteria by which a model judges."] = None
    folder: Annotated[Filled | None, "The files that a trial starts with."] = None
    args: Annotated[Any, "What a script or function gets, if not the task's text."] = None

    @property
    def key(self) -> str:
        """What an arm is given. A change to a check leaves it alone, and so costs no new trial."""
        return digest(json.dumps([self.task, self.folder, self.args], sort_keys=True))

    @property
    def argument(self) -> Any:
        return self.task if self.args is None else self.args

    @property
    def criteria(self) -> str | None:
        """For the judge, who also takes a task that has no check."""
        has_check = any(one is not None for one in (self.expect, self.equals, self.schema, self.command))
        return self.judge or (None if has_check else "It does what the task asks.")


def read_tasks(path: Path) -> list[Task]:
    """A YAML or JSON list, bare or under `tasks`, JSON Lines or CSV. An entry may be just the task's text."""
    suffix = path.suffix.lower()
    if suffix in (".jsonl", ".ndjson"):
        node = Node(list(islice(_json_lines(path), MAX_TASKS + 1)))
    elif suffix in (".csv", ".tsv", *tables.WORKBOOKS):
        node = Node(list(islice(_rows(path), MAX_TASKS + 1)))
    else:
        node = read_file(path)
    if isinstance(node.value, dict) and node.value.keys() == {"tasks"}:
        node = node.value["tasks"]
    if not isinstance(node.value, list) or not node.value:
        advice = "write a list of tasks, as in `- {task: Add 2 and 3, expect: 5}`."
        raise problem(str(path), node.line, advice)
    if len(node.value) > MAX_TASKS:
        raise problem(str(path), None, f"it has over {MAX_TASKS:,} tasks. Split it.")
    return [_task(path, number, entry) for number, entry in enumerate(node.value, 1)]


def _task(path: Path, number: int, entry: Node) -> Task:
    entry = entry if isinstance(entry.value, dict) else Node({"task": entry}, entry.line)
    document = Document(str(path) if entry.line else f"{path}, task {number}", entry, Task)
    given = dict(document.data)
    for key, node in entry.value.items():
        if key in _CHECKS and node.value is None:  # or the check would silently fall away
            raise document.error((key,), "this has no value. Give it one, in quotes, or remove it.")
    if (equals := entry.value.get("equals")) and equals.text is not None:
        given["equals"] = equals.text  # 007 and 3.10 stay as typed
    task = Task(**given)
    if task.schema is not None and (fault := schema_problem(task.schema)):
        raise document.error(("schema",), f"this is not a JSON Schema: {fault}.")
    if task.tests and not task.command:
        raise document.error(("tests",), "these files are for a command. Add one, as in `command: pytest`.")
    for key, name in (("folder", task.folder), ("tests", task.tests)):
        if name and not beside(path, name).is_dir():
            raise document.error((key,), f"there is no folder {quoted(name)} beside this file.")
    try:
        re.compile(task.extract or "")
    except (re.error, OverflowError, RecursionError) as error:
        raise document.error(("extract",), f"this is not a regular expression: {error}.") from None
    return task


def beside(path: Path, name: str) -> Path:
    return (path.parent / Path(name).expanduser()).resolve()


def _rows(path: Path) -> Iterator[Node]:
    """An empty cell is a key that the row does not have."""
    tables.format_of(path.name)
    try:
        with path.open("rb") as file:
            for row in tables.Table(file, str(path)):
                cells = {key: text for key, text in row.items() if text.strip()}
                yield Node({key: Node(text, None, text) for key, text in cells.items()})
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None


def _json_lines(path: Path) -> Iterator[Node]:
    def leaf(value: Any) -> Node:
        if isinstance(value, Node):
            return value
        if isinstance(value, list):
            return Node([leaf(item) for item in value], line)
        value = repair(value) if isinstance(value, str) else value
        return Node(value, line, value if isinstance(value, str) else json.dumps(value))

    def mapping(pairs: list[tuple[str, Any]]) -> Node:
        if twice := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
            raise problem(str(path), line, f"{quoted(twice[0])} is set twice. Keep one.")
        return Node({key: leaf(value) for key, value in pairs}, line)

    def number(typed: str) -> Node:
        return Node(float(typed), line, typed)  # so that `"expect": 3.10` keeps its zero

    for line, text in enumerate(read_text(path, most=MAX_LINES_BYTES).split("\n"), 1):
        try:
            if text.strip():
                yield leaf(json.loads(text, parse_float=number, object_pairs_hook=mapping))
        except (ValueError, RecursionError):
            advice = 'Give each task one line, as in {"task": "Add 2 and 3"}, with no comma after it.'
            raise problem(str(path), line, f"this line is not JSON. {advice}") from None
