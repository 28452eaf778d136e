"""`conjure demo`."""

import itertools
import shlex
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from conjure import Runtime
from conjure.cli.commands.demo import recovery, survey
from conjure.cli.commands.demo.agents import EDITOR, Team
from conjure.cli.common import options as o
from conjure.cli.common.output import fail, is_terminal, note, say, say_json
from conjure.cli.common.sessions import as_argument, short_path, store_dir
from conjure.cli.terminal.follow import see_through
from conjure.cli.terminal.run_view import View
from conjure.cli.terminal.view_model import ViewModel
from conjure.interpreters.config.load import default_path
from conjure.interpreters.config.masking import Secrets
from conjure.interpreters.config.model import Config
from conjure.interpreters.config.secrets import load_env, secret_values
from conjure.interpreters.records.verify import verify
from conjure.interpreters.store.folders import existing, read_manifest
from conjure.interpreters.store.locations import database_at, store_at
from conjure.interpreters.store.places import DEMO
from conjure.kernel import commands as cmd
from conjure.kernel import events as ev
from conjure.kernel.ids import ROOT, USER, owner_of, parent_of
from conjure.kernel.state import State
from conjure.projections.summary import EXIT_CODES
from conjure.projections.text import count, one_line
from conjure.support.errors import ConfigError

BEAT_S = 0.35


def demo(
    folder: Annotated[
        Path, typer.Argument(metavar="FOLDER", help="The files to survey. They are only read.")
    ] = Path(),
    store: o.StoreOption = None,
    as_json: o.JsonFlag = False,
) -> None:
    """A job is killed, resumed and forked. Then scripted agents survey a folder in parallel, cross-check and
    write a report, slowed down on a terminal so that you can watch. --json runs only the survey.
    """
    if not folder.is_dir():
        raise ConfigError(f"{folder} is not a folder. Name one, or none for this one.")
    folder = folder.resolve()
    if not (files := survey.find_files(folder)):
        note(f"{folder} has no files to read, so the agents get conjure's own kernel.")
        folder = Path(ev.__file__).resolve().parent
        files = survey.find_files(folder)
    elif len(files) == survey.MAX_FILES:
        note(f"That is a large folder, so the agents get its first {len(files):,} files.")
    team = Team(folder, BEAT_S if is_terminal(sys.stderr) else 0)
    home = store_dir(store)
    names = (f"demo-{number}" for number in itertools.count(1))
    name = next(one for one in names if not any(existing(home, one + end) for end in ("", "-job")))
    more = [] if as_json or database_at(home) else recovery.show(home, name)
    if more:
        note("3. A tree of agents, each of which reaches only what it was given", "bold")

    def open_session() -> Runtime:
        rt = Runtime(engine_factory=team.behaviors.factory(), store_dir=home, session_id=name)
        assert rt.session_dir is not None
        store_at(rt.session_dir).update_manifest(**{DEMO: str(folder)})
        return rt

    _suggest(as_argument(_survey(team, files, open_session, as_json=as_json)), more)


def go_on(session: Path, state: State, *, as_json: bool) -> None:
    """Continues a demo that was forked or stopped. A Python function cannot go on from where it was."""
    folder = Path(read_manifest(session)[DEMO])
    if not (files := survey.find_files(folder) if folder.is_dir() else []):
        raise ConfigError(f"{folder}, which this demo surveyed, has no files now. Run `conjure demo` anew.")
    team = Team(folder, BEAT_S if is_terminal(sys.stderr) else 0)
    note("The demo's agents are Python functions, which cannot go on in mid-turn. The editor begins again.")
    helpers = [key for key, agent in state.agents.items() if parent_of(key) == ROOT and not agent.ended]
    first = [cmd.Terminate(USER, address) for address in sorted(helpers)]
    if state.messages and not state.agents[ROOT].turns:
        files = []
    factory = team.behaviors.factory()
    _survey(
        team, files, lambda: Runtime.resume(session, engine_factory=factory, first=first), as_json=as_json
    )


def _survey(team: Team, files: list[str], open_session: Callable[[], Runtime], *, as_json: bool) -> Path:
    """With no `files`, the editor has a task that it has yet to read."""

    def opened() -> Runtime:
        try:
            team.rt = open_session()
            team.rt.host.setup.secrets = Secrets(secret_values(Config(folder=team.folder), load_env()))
        finally:
            team.has_session.set()
        return team.rt

    def begin(rt: Runtime) -> None:
        root = ROOT if ROOT in rt.live_state.agents else rt.root(EDITOR)
        if files:
            rt.send(root, {"survey": team.folder.name, "files": files})

    rt, _, report = see_through(opened, begin, _Story(team.folder, len(files)))
    assert rt.session_dir is not None
    if as_json:
        say_json(report)
    if report["status"] != "done":
        note(f"{report['status'].capitalize()}. {report['reason']}")
        raise typer.Exit(EXIT_CODES[report["status"]])
    if not as_json:
        say(report["result"], "bold")
        say(f"The report is in {short_path(team.report)}")
    _prove(rt, rt.session_dir)
    return rt.session_dir


class _Story(View):
    """Says what is happening, and why it matters."""

    def __init__(self, folder: Path, files: int) -> None:
        self.subject = f"{count(files, 'file')} in {folder}" if files else str(folder)

    def opening(self, state: State, name: str) -> str:
        agents = "The agents are Python functions: no model, key or network."
        return f"Session {name}: a survey of {self.subject}\n{agents}\n"

    def line(self, session: ViewModel, event: ev.Event, *, live: bool) -> str | None:
        name = session.name_of
        match event:
            case ev.Spawned():
                return None if live else f"  + {event.agent} {event.label}: {one_line(event.role_prompt)}"
            case ev.ProgramStarted():
                return (
                    f"The {name(owner_of(event.program))} maps the files over readers, who work in parallel."
                )
            case ev.Refused():
                return f"The kernel refuses the {name(event.by)}'s message: it was never given that address."
            case ev.Granted():
                holder, other = name(event.holder), name(event.capability)
                return f"The {name(event.granter)} introduces the {holder} to the {other}. Now it may ask."
            case ev.Sent(to="@user"):
                return "The report is written.\n"
        return None


def _prove(rt: Runtime, folder: Path) -> None:
    found = verify(folder)
    if not found.ok or Runtime.replay(folder).state != rt.state:
        fail(f"The replay differs from the run. {found.divergence or ''}")
        raise typer.Exit(1)
    events, decisions = count(found.events, "event"), count(found.decisions, "decision")
    note(f"\nVerified: {events} replay to the same state; {decisions} derive again.", "green")


def _suggest(session: str, more: list[tuple[str, str]]) -> None:
    steps = {
        "Look inside": [
            (f"conjure trail {session}", "who said what to whom"),
            (f"conjure why {session} checker surveyor", "the grant behind a message"),
            *more,
            (f"conjure web --replay {session}", "scrub through it in a browser"),
        ],
        "Then give the work to a real model": [
            ("conjure config set ANTHROPIC_API_KEY", "or OPENAI_API_KEY"),
            *([] if default_path() else [("conjure init", "writes conjure.yaml")]),
            ('conjure run --task "Review this folder"', "$10 at most, unless you say"),
        ],
    }
    activate = Path(sys.prefix, "bin", "activate")
    if activate.exists() and not shutil.which("conjure"):  # as after `make demo`
        first = (f". {shlex.quote(short_path(activate))}", "puts conjure on your PATH")
        steps["Look inside"].insert(0, first)
    width = max(len(command) for commands in steps.values() for command, _ in commands)
    for heading, commands in steps.items():
        note(f"\n{heading}:", "bold")
        for command, purpose in commands:
            note(f"  {command:<{width}}  # {purpose}")
