"""An org compiles to ordinary commands: a passive root that holds the roles' tools, and one pure program."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import attrs

from conjure.effects.programs.org.certification import with_heading
from conjure.effects.programs.org.chart import PREFIX, Chart
from conjure.interpreters.config.detect import NO_MODEL
from conjure.interpreters.config.roles import Role, Staff
from conjure.interpreters.orgs import certificates
from conjure.interpreters.runtime import opening
from conjure.interpreters.runtime.base import BaseRuntime
from conjure.interpreters.store.org_records import Records
from conjure.interpreters.system.files import File
from conjure.kernel import commands as cmd
from conjure.kernel.events import ProgramStarted
from conjure.kernel.ids import ROOT, USER
from conjure.kernel.state import State
from conjure.support.errors import ConfigError
from conjure.support.values import as_text

EARLIER_CHARS = 20_000
_SHOWN = ("id", "role", "model", "samples", "passed", "lower_bound", "expires")


def start_org(
    rt: BaseRuntime, goal: str, *, files: Sequence[File] = (), records: Path | None = None
) -> list[str]:
    """Gives the config's org a goal and returns at once, with any warnings.

    While the org is at work, the text goes to its top role instead. Notes and certificates come from the
    session's store, or from the store `records`.
    """
    host, setup = rt.host, rt.host.setup
    if setup.config is None or setup.config.org is None:
        raise ConfigError("This session's config has no org. Send the task to its root instead.")
    if not isinstance(goal, str) or not goal.strip():
        raise ConfigError("An org's goal is text, and cannot be empty.")
    if not rt.live_state.settings.models:
        raise ConfigError(NO_MODEL)
    staff = Staff(setup.config, rt.live_state.settings)
    args = _arguments(staff, goal, records or setup.records_dir, setup.dry_run)
    args |= {"files": list(files)} if files else {}
    started = (event for event in rt.events() if isinstance(event, ProgramStarted))
    goals = [event.args["goal"] for event in started if event.name.startswith(PREFIX)]
    with host.reading():
        state = rt.state
        if top := top_at_work(state):
            warnings, commands = [], [cmd.Send(USER, top, [goal, *files] if files else goal)]
        else:
            warnings, commands = staff.warnings, _opening(staff, args, state, goals)
        if ROOT not in state.agents and staff.org.sandbox_dir:
            opening.use_workspace(setup, staff.org.sandbox_dir)
        for command in commands:
            if not (outcome := host.submit(command))["ok"]:
                raise ConfigError(outcome["error"], code=outcome["code"])
    host.sync()  # nothing is acknowledged before it is safe
    return warnings


def top_at_work(state: State) -> str | None:
    for program in state.programs.values():
        if program.profile.name.startswith(PREFIX):
            return state.labels.get(f"{ROOT} {Chart.of(program.profile.args).top}")
    return None


def _opening(staff: Staff, args: dict[str, Any], state: State, goals: list[str]) -> list[Any]:
    commands: list[cmd.Command] = [cmd.Note(USER, "warning", text) for text in staff.warnings]
    if (root := state.agents.get(ROOT)) is None:
        commands.append(cmd.Spawn(USER, staff.coordinator()))
    else:  # the roles of the last goal have ended, and their conversations with them
        args = args | {"brief": _follow_up(args["goal"], goals, root.answer)}
    return [*commands, cmd.StartProgram(ROOT, PREFIX + staff.org.deliberation, args, report=True)]


def _follow_up(goal: str, earlier: list[str], last_result: Any) -> str:
    """The user's own words are kept whole."""
    parts = [goal]
    if others := [text for text in dict.fromkeys(earlier) if text != goal]:
        parts += ["The org's earlier goals, oldest first, which hold where this one is silent:", *others]
    if last_result is not None:
        text = as_text(last_result)
        cut = f"\n[Only the first {EARLIER_CHARS:,} of its {len(text):,} characters.]" * (
            len(text) > EARLIER_CHARS
        )
        parts.append(f"This follows on from the org's last result:\n{text[:EARLIER_CHARS]}{cut}")
    return "\n\n".join(parts)


def _arguments(staff: Staff, goal: str, store: Path | None, dry_run: bool) -> dict[str, Any]:
    """Whatever the run takes from outside is here, and so in the log."""
    org = staff.org
    remembers = any(role["memory"] for role in staff.roles)
    notes = Records(store).notes(org.name) if store and remembers else []
    held = certificates.reviewed(store, org.name) if store and staff.routing and not dry_run else []
    validator = {} if org.validator is None else attrs.asdict(org.validator)
    if dry_run and validator:
        staff.warnings.append("A dry run does not apply the validator.")
    return {
        "name": org.name,
        "goal": goal,
        "brief": goal,
        "max_rounds": org.max_rounds,
        "validator": {key: value for key, value in validator.items() if value is not None and not dry_run},
        "validates_work": True,
        "judge_model": staff.routing.get("strong"),
        "roles": [_certified(staff, _recalling(role, notes), held) for role in staff.roles],
    }


def _told(role: Role, text: str) -> Role:
    return role | {"spec": role["spec"] | {"role_prompt": f"{role['spec']['role_prompt']}\n\n{text}"}}


def _recalling(role: Role, notes: list[dict[str, Any]]) -> Role:
    recalled = [note["note"] for note in notes if role["memory"] and note["role"] == role["role"]]
    text = "\n".join(["Your notes from earlier runs, oldest first:", *(f"- {note}" for note in recalled)])
    return (_told(role, text) if recalled else role) | {"recalled": recalled}


def _certified(staff: Staff, role: Role, held: list[dict[str, Any]]) -> Role:
    """A certificate is for one model and one persona."""
    routing = role["spec"].get("routing", {})
    valid = [c for c in held if (c["role"], c["status"]) == (role["role"], "valid")]
    wanted = (routing.get("cheap"), certificates.persona_digest(role["persona"]))
    found = next((c for c in valid if (c["model"], c["persona"]) == wanted), None)
    if found is None:
        if valid:
            why = "was earned with another persona or model, so it is not used"
            staff.warnings.append(f"{role['role']}'s certificate {why}. Run: conjure certify")
        return role
    role = _told(role, with_heading(found["guidance"]))
    spec = role["spec"] | {"routing": routing | {"certificate": found["id"]}}
    return role | {"spec": spec, "certificate": {key: found[key] for key in _SHOWN}}
