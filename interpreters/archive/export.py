"""Writes a session out for someone else. The same session always gives the same bytes."""

import json
import posixpath
import tarfile
import zlib
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from attrs import asdict

from conjure.interpreters.archive import history, tarball, workspaces
from conjure.interpreters.archive.origin import Origin
from conjure.interpreters.archive.relog import Relog
from conjure.interpreters.archive.scrub import Scrubber
from conjure.interpreters.records.verify import verify
from conjure.interpreters.session.setup import COPIES
from conjure.interpreters.store.attachments import StoredFiles, stored_in
from conjure.interpreters.store.files import BLOBS, JOURNAL, MANIFEST, FileStore
from conjure.interpreters.store.locations import store_at
from conjure.interpreters.store.places import LOCAL_ENTRIES
from conjure.interpreters.store.reader import JournalReader
from conjure.interpreters.system.files import File
from conjure.interpreters.system.staging import staging
from conjure.interpreters.trees.exported import FILES, has_trees, open_trees
from conjure.interpreters.trees.git import FilesError
from conjure.interpreters.trees.lasting import OWN, fetch_workspace
from conjure.kernel.ids import owner_of
from conjure.kernel.state import State
from conjure.projections.files import FileHistory
from conjure.projections.readme import readme
from conjure.projections.roster import Roster
from conjure.projections.summary import summary
from conjure.support.errors import ConfigError, JournalError

DEFAULT_MAX_FILE_MB = 10.0
LAYOUT = ("README.md", "agents.jsonl", BLOBS, JOURNAL, MANIFEST, "summary.json", "workspaces")
Progress = Callable[[str, float], None]  # a stage, and the fraction of it that is done


class _Choices(NamedTuple):
    with_workspaces: bool
    max_file_mb: float
    scrub: bool


def export_session(
    session_dir: Path,
    target: Path,
    *,
    archive: bool = True,
    with_workspaces: bool = True,
    max_file_mb: float = DEFAULT_MAX_FILE_MB,
    scrub: bool = True,
    progress: Progress = lambda stage, done: None,
) -> dict[str, Any]:
    """Writes a .tar.gz or a folder at `target`, whole or not at all, and returns its manifest."""
    fetch_workspace(session_dir)
    origin, target = Origin.of(session_dir), target.expanduser().resolve()
    _check_target(origin, target, archive=archive, with_workspaces=with_workspaces)
    target.parent.mkdir(parents=True, exist_ok=True)
    with staging(
        target.parent, origin.folder.parent if origin.folder.parent.name == "sessions" else None
    ) as scratch:
        made = Path(scratch, "export")
        for part in (BLOBS, "workspaces"):
            (made / part).mkdir(parents=True)
        manifest = _fill(made, origin, _Choices(with_workspaces, max_file_mb, scrub), progress)
        if archive:
            progress("Packing", 0)
            tarball.pack(made, made := Path(scratch, "archive"), manifest["session"])
        elif target.exists():
            target.rename(Path(scratch, "replaced"))
        made.replace(target)
    return manifest


def _fill(made: Path, origin: Origin, choices: _Choices, progress: Progress) -> dict[str, Any]:
    size = max(extent.size if (extent := store_at(origin.folder).extent()) else 0, 1)
    verified = verify(origin.folder, progress=lambda done: progress("Verifying", done / size))
    if not verified.events:
        raise JournalError(f"{origin.folder.name} has no events, so there is nothing to export.")
    events = None if verified.divergence else verified.events  # as many as the export's log will have
    scrubber, versions = _write_history(made, origin, events, choices, progress)
    relog, roster = Relog(origin.folder, verified, scrubber), Roster()
    for event in relog.write(
        made, lambda done: progress("Scrubbing" if scrubber else "Copying", done / size)
    ):
        roster.add(event)
    state = relog.checker.past.view
    progress("Copying working files", 0)
    copier = workspaces.Copier(made, scrubber, choices.max_file_mb)
    _copy_stored_files(origin, relog, scrubber, copier, made)
    if choices.with_workspaces:
        _copy_workspaces(origin, state, copier)
    else:
        copier.omit("workspaces", "--no-workspaces")

    manifest = {
        key: value for key, value in origin.manifest.items() if key not in (*LOCAL_ENTRIES, "archive")
    }
    manifest["session"] = origin.folder.name
    manifest = scrubber.value(manifest) if scrubber else manifest
    files = asdict(copier.files)
    if scrubber and scrubber.skips_user_name:
        files["not_scrubbed"].append(
            {"path": "*", "reason": "a user name that is a common word, outside paths"}
        )
    manifest["archive"] = {
        "source_head": relog.reader.head,
        "head": relog.head,
        "events": relog.reader.count,
        "source_diverges_at_line": verified.divergence and verified.divergence.line,
        "scrubbed": scrubber and {kind: scrubber.counts[kind] for kind in ("secrets", "paths", "user_names")},
        "trusted": relog.trusted,
        "working_files": files["copied"],
        "omitted": files["omitted"],
        "not_scrubbed": files["not_scrubbed"],
        "history": versions,
    }
    costs = roster.ledger.report()
    totals = summary(state, manifest["session"]) | {"events": state.seq}
    totals["costs"] = {key: costs[key] for key in ("total", "by_model", "by_phase")}
    _write(made / MANIFEST, json.dumps(manifest, indent=2))
    _write(made / "summary.json", json.dumps(totals, indent=2))
    _write(made / "README.md", readme(totals, manifest["archive"]))
    with (made / "agents.jsonl").open("w", encoding="utf-8") as file:
        file.writelines(f"{json.dumps(row)}\n" for row in roster.rows())
    return manifest


def _write_history(
    made: Path, origin: Origin, events: int | None, choices: _Choices, progress: Progress
) -> tuple[Scrubber | None, dict[str, Any] | None]:
    """The scrubber, which learns from old versions too, and the manifest's `history`."""
    scrubber, failure, folder = None, None, origin.folder
    steps = FileHistory(islice(JournalReader(folder).events(), events)).steps if has_trees(folder) else []
    if steps:
        progress("Copying the files' history", 0)
        try:
            with open_trees(folder) as trees:
                versions = history.Versions(trees, steps)
                scrubber = origin.scrubber(versions.secrets()) if choices.scrub else None
                if not choices.with_workspaces:
                    return scrubber, history.without_history("--no-workspaces")
                rules = origin.rules(origin.workspace or folder / OWN)
                writer = history.Writer(versions, rules, scrubber, choices.max_file_mb)
                return scrubber, writer.write(made / FILES, is_whole_project=origin.may_share_workspace)
        except FilesError as error:
            (made / FILES).unlink(missing_ok=True)
            failure = str(error)
    if choices.scrub:
        scrubber = scrubber or origin.scrubber()
        failure = scrubber.value(failure)
    return scrubber, history.without_history(failure) if failure else None


def _copy_stored_files(
    origin: Origin, relog: Relog, scrubber: Scrubber | None, copier: workspaces.Copier, made: Path
) -> None:
    """Nothing can be cut out of an image or a PDF, so one that shows what scrubbing removes is left out."""
    theirs, ours = StoredFiles(store_at(origin.folder)), StoredFiles(FileStore(made))
    events = islice(JournalReader(origin.folder).events(), relog.reader.count)
    for content in {one.hash: one for event in events for one in stored_in(event)}.values():
        path, text, data = f"{BLOBS}/{content.hash}", content.text or "", theirs.data(content)
        if scrubber and (scrubber.text(text) != text or scrubber.finds_in(data)):
            copier.omit(path, "an attached file that holds a secret, a local path or the user's name")
            continue
        ours.keep(File.known(content, data))
        if scrubber:
            copier.files.not_scrubbed.append(
                {"path": path, "reason": "an attached file, whose pictures cannot be searched"}
            )


def _write(path: Path, text: str) -> None:
    path.write_text(f"{text}\n", encoding="utf-8")


def _copy_workspaces(origin: Origin, state: State, copier: workspaces.Copier) -> None:
    own, outside, is_shared = origin.folder / "workspaces", origin.workspace, origin.shares_workspace
    # Isolated copies hold the whole project, ignored files too. Their changes are in the history.
    copies = [origin.folder / COPIES]
    if outside and outside.is_relative_to(own):
        outside = None
    if origin.is_fork_of_shared:
        outside, is_shared = origin.folder / OWN, True
        copies.append(outside)
    if own.is_dir() and not own.is_symlink():
        paths = (path for path in workspaces.walk(own) if not any(map(path.is_relative_to, copies)))
        copier.copy(origin.rules(own), paths, "workspaces")
    if outside is None:
        return
    if is_shared:
        written = [outside / name for name in _written(state, outside)]
        copier.copy(origin.rules(outside), written, "workspaces/root")
        copier.omit(
            "workspaces/root",
            "the workspace is a whole project: only files that Write or Edit changed are here",
        )
    elif outside.is_dir():
        copier.copy(origin.rules(outside), workspaces.walk(outside), "workspaces/root")
    else:
        copier.omit("workspaces/root", "the folder is no longer there")


def _written(state: State, workspace: Path) -> list[str]:
    """Relative to the root's workspace."""
    names = set()
    for call in state.tools.values():
        if call.name in ("Write", "Edit") and call.outcome and call.outcome["ok"]:
            path = str(call.args.get("path")).replace(f"{workspace}/", "[workspace]/", 1)
            top, slash, rest = path.partition("/")
            base = state.agents[owner_of(call.by)].authority.workspace
            whole = top in ("[project]", "[workspace]")  # it was absolute
            names.add(posixpath.normpath(rest if whole else posixpath.join(base, top + slash + rest)))
    return sorted(name for name in names if name.split("/")[0] not in ("", ".", ".."))


def _check_target(origin: Origin, target: Path, *, archive: bool, with_workspaces: bool) -> None:
    if target.is_relative_to(origin.folder):
        raise ConfigError(f"{target} is inside the session itself. Give another path with -o.")
    inside = origin.workspace and not origin.shares_workspace and target.is_relative_to(origin.workspace)
    if inside and with_workspaces:
        raise ConfigError(f"{target} is inside the workspace that it would copy. Give another path with -o.")
    if target.exists() and not (_is_archive_or_empty(target) if archive else _is_export_or_empty(target)):
        raise ConfigError(f"{target} exists and is not an earlier export. Give another path with -o.")


def _is_export_or_empty(folder: Path) -> bool:
    layouts = (set[str](), {*LAYOUT}, {*LAYOUT, FILES})
    return folder.is_dir() and {path.name for path in folder.iterdir()} in layouts


def _is_archive_or_empty(path: Path) -> bool:
    if not path.is_file() or not path.stat().st_size:
        return path.is_file()
    try:
        with tarfile.open(path, "r:gz") as tar:
            return [Path(entry.name).name for entry in islice(tar, 1, 3)] == list(LAYOUT[:2])
    except (tarfile.TarError, OSError, EOFError, zlib.error):
        return False
