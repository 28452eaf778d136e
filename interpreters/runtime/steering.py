"""The user's commands to a session that this process does not run."""

from collections.abc import Sequence
from pathlib import Path

from conjure.effects.admission import admitted_or_rejected
from conjure.effects.outcomes import error_of
from conjure.interpreters.runtime import opening
from conjure.interpreters.runtime.resuming import config_for_secrets
from conjure.interpreters.session.setup import Setup
from conjure.interpreters.store import folders, snapshots
from conjure.interpreters.store.attachments import StoredFiles
from conjure.interpreters.store.locations import in_database, store_at
from conjure.interpreters.system.clock import now
from conjure.kernel import commands as cmd
from conjure.kernel.events import Outcome
from conjure.projections.summary import due_at
from conjure.support.errors import JournalError


def steer(session_dir: Path, commands: Sequence[cmd.Command]) -> list[Outcome]:
    """Records the user's commands in a stopped session and starts no work. A refusal is raised.

    If a service has the session open, they are passed to it.
    """
    setup = Setup(session_dir.name, session_dir.resolve())
    opening.use_secrets(setup, config_for_secrets(session_dir, folders.continuable(session_dir)))
    if (outcomes := _passed_on(session_dir, setup, commands)) is None:
        outcomes = _recorded(session_dir, setup, commands)
    if refused := next((outcome for outcome in outcomes if not outcome["ok"]), None):
        raise error_of(refused)
    return outcomes


def is_served(session_dir: Path) -> bool:
    """Whether a service goes on with it unasked."""
    return "service" in folders.read_manifest(session_dir)


def ask_service_to_let_go(session_dir: Path) -> None:
    """For whoever needs the session to itself. A service gives up one that is at rest."""
    store = store_at(session_dir)
    if not (store.is_being_written() and is_served(session_dir)):
        return
    if row := in_database(session_dir):
        from conjure.interpreters.store.postgres import forwarding

        if forwarding.ask_for(row):
            return
    advice = "Try again once it has been idle for a while, or its service has stopped."
    raise JournalError(f"The session {session_dir.name} is open in a service. {advice}", code="locked")


def _passed_on(session_dir: Path, setup: Setup, commands: Sequence[cmd.Command]) -> list[Outcome] | None:
    if not ((store := in_database(session_dir)) and is_served(session_dir) and store.is_being_written()):
        return None
    from conjure.interpreters.store.postgres import forwarding

    limits, keep = snapshots.live(store)[0].view.settings.limits, StoredFiles(store, setup.clean).keep
    admitted = (admitted_or_rejected(command, limits, setup.clean, keep) for command in commands)
    return [forwarding.pass_on(store, command)["outcome"] for command in admitted]


def _recorded(session_dir: Path, setup: Setup, commands: Sequence[cmd.Command]) -> list[Outcome]:
    recorder = opening.recorder_of(store_at(session_dir), setup)
    try:
        recorder.store.set_due(now())
        d, outcomes, keep = recorder.machine.view, [], StoredFiles(recorder.store, setup.clean).keep
        # A session's time stands still until it resumes, unless it is a service's.
        moment = max(now(), d.now) if is_served(session_dir) else d.now
        for command in commands:
            outcomes.append(
                recorder.machine.submit(
                    admitted_or_rejected(command, d.settings.limits, setup.clean, keep), moment
                )
            )
        recorder.ready(None)
        recorder.flush()
        recorder.journal.sync()
        recorder.store.set_due(due_at(d, now()))
    finally:
        recorder.store.close()
    return outcomes
