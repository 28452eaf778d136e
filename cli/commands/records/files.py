"""`conjure changes`, `undo`, `apply` and `blame`."""

import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import typer

from conjure.cli.common import options as o
from conjure.cli.common.output import fail, is_terminal, note, say, say_json
from conjure.cli.common.reading import UntilOption, say_lines
from conjure.cli.common.sessions import as_argument, resolve_session
from conjure.interpreters.records import files
from conjure.interpreters.store.folders import read_manifest
from conjure.interpreters.store.places import known_places, original_of
from conjure.interpreters.trees import blame as blaming
from conjure.interpreters.trees import reading
from conjure.interpreters.trees.exported import open_trees
from conjure.interpreters.trees.lasting import OWN
from conjure.interpreters.trees.merging import Choice, Side
from conjure.interpreters.trees.objects import EMPTY, Why
from conjure.interpreters.trees.reading import Change
from conjure.projections.files import FileHistory, Step
from conjure.projections.text import count, some
from conjure.support.errors import ConfigError
from conjure.support.values import clip

AgentArg = Annotated[str | None, typer.Argument(metavar="AGENT", help="An agent's id or label.")]
MineFlag = Annotated[bool, typer.Option("--mine", help="In a conflict, keep the lines that your folder has.")]
MAX_CONFLICTS_SHOWN = 20


def changes(
    session: o.SessionArg,
    agent: AgentArg = None,
    until: UntilOption = None,
    store: o.StoreOption = None,
    as_json: o.JsonFlag = False,
) -> None:
    """`git apply` takes it. Your own edits are not in it, and stderr names what the record leaves out.

    With AGENT: what it and the agents below it did, merged or not.
    """
    folder = resolve_session(session, store)
    files.require_record(folder, past := files.history(folder, until))
    with files.changes(folder, past, agent) as (trees, changed, unrecorded):
        prefix = _place_in_repository(folder)
        patch = reading.patch(trees, (one._replace(path=reading.below(prefix, one.path)) for one in changed))
        left_out = reading.left_out(trees, past.tree_at(files.copy_of(past, agent)) or EMPTY) | unrecorded
    if as_json:
        text = patch.decode(errors="surrogateescape")
        return say_json({"files": _rows(changed), "patch": text, "left_out": _reasons(left_out)})
    if is_terminal(sys.stdout):
        say(patch.decode(errors="replace").removesuffix("\n"))
    else:
        sys.stdout.buffer.write(patch)
        sys.stdout.flush()
    if not changed:
        undone = [step.event.seq for step in past.steps if step.event.cause == "undone"]
        note("No changes." + (f" `--until {undone[0] - 1}` shows those that were undone." if undone else ""))
    return _note_left_out("Left out of the record", left_out)


def _own_manifest(folder: Path) -> dict[str, Any]:
    """An export's may not lead us to other folders."""
    return {} if "archive" in (manifest := read_manifest(folder)) else manifest


def _place_in_repository(folder: Path) -> str:
    """Git counts a patch's paths from the top, and silently skips those outside the current folder."""
    manifest = _own_manifest(folder)
    if (top := known_places(folder, manifest).workspace or original_of(folder, manifest)) is None:
        return ""
    root = next((up for up in (top, *top.parents) if os.path.lexists(up / ".git")), top)
    return "/".join(top.relative_to(root).parts)


def undo(
    session: o.SessionArg,
    to: Annotated[
        int | None,
        typer.Option("--to", metavar="N", min=0, help="Go back to after event N, not to before the run."),
    ] = None,
    mine: MineFlag = False,
    store: o.StoreOption = None,
    as_json: o.JsonFlag = False,
) -> None:
    """If you have since changed the same lines, nothing is done. An undo is logged, and can be undone."""
    done = files.undo(resolve_session(session, store), to, _choice("mine" if mine else None))
    _report(done, "Put back", "put back", "--mine undoes the rest, and keeps your lines.", as_json)


def apply(
    session: o.SessionArg,
    agent: AgentArg = None,
    mine: MineFlag = False,
    theirs: Annotated[
        bool, typer.Option("--theirs", help="In a conflict, take the session's lines.")
    ] = False,
    store: o.StoreOption = None,
    as_json: o.JsonFlag = False,
) -> None:
    """It is a three-way merge, and a conflict changes nothing. `conjure undo` takes it back.

    A fork's changes go to the folder that it was forked from, and are logged in that session.
    """
    if mine and theirs:
        raise ConfigError("Give --mine or --theirs, not both.")
    side: Side | None = "mine" if mine else "theirs" if theirs else None
    done = files.apply(resolve_session(session, store), agent, _choice(side))
    _report(done, "Changed", "applied", "--mine or --theirs says whose lines win.", as_json)


def _choice(side: Side | None) -> Choice:
    return lambda path: side


def _report(done: files.Rewritten, verb: str, missed: str, advice: str, as_json: bool) -> None:
    back = f"conjure undo {as_argument(done.session)} --to {done.before}" if done.is_logged else None
    if as_json:
        conflicts = [{"path": one.path, "reason": one.why, "lines": one.lines} for one in done.conflicts]
        unchanged = {"left_out": _reasons(done.left_out), "kept": done.kept}
        say_json({"files": _rows(done.changes), "conflicts": conflicts, **unchanged, "undo": back})
    if done.conflicts:
        for one in () if as_json else done.conflicts[:MAX_CONFLICTS_SHOWN]:
            note(f"{one.path} {one.why}" + (f":\n{clip(one.lines, 4000)}" if one.lines else "."))
        fail(f"Nothing was changed, for conflicts in {some(one.path for one in done.conflicts)}. {advice}")
        raise typer.Exit(1)
    if not as_json:
        say_lines(f"{row['change']:<9}{row['path']}" for row in _rows(done.changes))
        is_fork = "forked_from" in read_manifest(done.session)
        what = count(len(done.changes), "file") + f" in the folder of the fork {done.session.name}" * is_fork
        note(f"{verb} {what}. To take that back: {back}" if back else "Nothing to do.")
        _note_left_out(f"Changed, but not in the record, so not {missed}", done.left_out)
        if done.kept:
            lost = some(dict.fromkeys(done.kept.values()), 10)
            note(f"Kept, as it may be all that is left of {lost}: {some(done.kept, 10)}")


def _rows(changed: Iterable[Change]) -> list[dict[str, str]]:
    return [{"path": one.path, "change": one.kind} for one in changed]


def _reasons(left_out: dict[str, Why]) -> dict[str, str]:
    return {path: why.value for path, why in left_out.items()}


def _note_left_out(heading: str, left_out: dict[str, Why]) -> None:
    for why in Why:
        if (paths := [path for path in left_out if left_out[path] == why]) and why != Why.GIT:
            note(f"{heading} ({why.value}): {some(paths, 10)}")


def blame(
    session: o.SessionArg,
    file: Annotated[Path, typer.Argument(metavar="FILE", help="Its path from here, or in the workspace.")],
    until: UntilOption = None,
    store: o.StoreOption = None,
    as_json: o.JsonFlag = False,
) -> None:
    """It is of the file as it was last recorded. A merged line is put down to the agent that wrote it."""
    folder = resolve_session(session, store)
    files.require_record(folder, past := files.history(folder, until))
    tree = past.tree_at(copy := files.copy_of(past, None)) or EMPTY
    with open_trees(folder) as trees:
        found = ((name, reading.entry_at(trees, tree, name)) for name in _spellings(folder, file))
        path, entry = next(((name, entry) for name, entry in found if entry), ("", None))
        if entry is None or not entry.is_file:
            why = f"is left out of the record ({entry.why.value})" if entry and entry.why else None
            raise ConfigError(f"{file} {why or f'is not a file in the record of {folder.name}'}.")
        if b"\0" in (data := trees.read(entry.oid))[:8000]:
            raise ConfigError(f"{file} is a binary file, so it has no lines.")
        origins = blaming.blame(trees, past.steps, copy, path)
        befores = {step.before for step in origins if step.before and step.event.cause == "found"}
        unseen = {tree for tree in befores if (was := reading.entry_at(trees, tree, path)) and was.why}
    rows = [
        {"line": number, "text": line.decode(errors="replace"), **_origin(past, step, unseen)}
        for number, (line, step) in enumerate(zip(blaming.lines_of(data), origins, strict=True), 1)
    ]
    if as_json:
        return say_json({"path": path, "lines": rows})
    names = [" or ".join(map(_author, row["authors"])) or f"({row['origin']})" for row in rows]
    width, digits = max(map(len, names), default=0), len(str(len(rows)))
    return say_lines(
        f"{name:<{width}}  {row['line']:>{digits}}  {row['text'].removesuffix(chr(13))}"
        for name, row in zip(names, rows, strict=True)
    )


def _spellings(folder: Path, file: Path) -> Iterable[str]:
    manifest = _own_manifest(folder)
    here = Path(os.path.realpath(file.parent), file.name)
    for top in (known_places(folder, manifest).workspace or folder / OWN, original_of(folder, manifest)):
        if top and here.is_relative_to(top):
            yield str(here.relative_to(top))
    yield os.path.normpath(file)


def _origin(past: FileHistory, step: Step, unseen: set[str]) -> dict[str, Any]:
    """The trees that are `unseen` left the file out, so anyone may have written it by then."""
    event = step.event
    origin: str = "agent" if event.calls else "user" if event.cause == "found" else event.cause
    origin = "unrecorded" if step.before in unseen else origin if step.before else "original"
    return {"origin": origin, "event": event.seq, "authors": [past.author(call) for call in event.calls]}


def _author(author: dict[str, Any]) -> str:
    label = f" ({clip(author['label'], 30)})" if author["label"] else ""
    if author["model_call"] is None:
        return f"{author['call']}{label}"
    return f"{author['model_call']}{label}, event {author['model_call_event']}"
