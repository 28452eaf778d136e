"""The commands that bring a resumed session's live agents into line with today's config."""

from collections.abc import Iterator, Sequence
from typing import Any

from attrs import evolve, frozen

from conjure.effects.arguments import accepted_arguments
from conjure.effects.programs.org.chart import org_of
from conjure.effects.tools.catalog import TOOL_GROUPS, is_built_in
from conjure.interpreters.config.model import Config
from conjure.interpreters.config.roles import Staff, additions_to
from conjure.interpreters.config.workflow_root import (
    function_root,
    is_for_functions,
    is_workflow,
    workflow_root,
)
from conjure.interpreters.runtime.settings import first_model
from conjure.kernel import commands as cmd
from conjure.kernel.ids import GIVE, ROOT, USE, USER
from conjure.kernel.models import to_nano
from conjure.kernel.rules import addresses, authority
from conjure.kernel.spec import AgentSpec, Settings
from conjure.kernel.state import Agent, State

_FIXED_AT_BIRTH = ("label", "capabilities", "initial_message", "oneshot", "phase", "workspace")
_FIXED_FOR_A_GOAL = ("name", "deliberation", "max_rounds", "validator")


@frozen
class Amendments:
    """`d` already has today's settings, and `was` holds those before. `is_explicit` means that the user
    passed the config, so that all of it applies, and not just what was edited."""

    d: State
    was: Settings
    old: Config
    new: Config
    is_explicit: bool
    functions: Sequence[str]  # the toolkits that were given from Python

    def commands(self) -> list[cmd.Command]:
        d, new = self.d, self.new
        if ROOT not in d.agents:
            return [cmd.Spawn(USER, evolve(new.root, sandbox_dir=None))] if new.root else []
        if (root := d.agents[ROOT]).ended:
            return []
        commands = list(self._org(root) if new.org else self._root(root))
        moved = {command.address for command in commands if isinstance(command, cmd.Amend) and command.model}
        return [*commands, *(move for move in self._replacements() if move.address not in moved)]

    @property
    def _is_changed(self) -> bool:
        return self.is_explicit or self.old != self.new

    def _root(self, root: Agent) -> Iterator[cmd.Command]:
        old, new = self.old.root, self.new.root
        if is_for_functions(self.d):
            old, new = function_root(self.old, ()), function_root(self.new, self.functions)
        elif is_workflow(self.d):
            old, new = workflow_root(self.old), workflow_root(self.new)
        if new:
            yield cmd.Reauthorize(ROOT, self._with_users_grants(root, old, new))
        elif old:
            yield _warning("The config has no root now, so the root keeps its tools and permissions.")
        if not self._is_changed:
            return
        main = root.profile.model or self.was.default_model or next((m.id for m in self.was.models), None)
        if model := first_model(self.new, self.d.settings):
            yield from self._moves(root, main, model.id)
        if new:
            yield from self._profile(root, new)
            yield from self._budget(root, old.budget if old else None, new.budget)
        if (
            new
            and old
            and (fixed := [key for key in _FIXED_AT_BIRTH if getattr(old, key) != getattr(new, key)])
        ):
            yield _warning(
                f"root.{fixed[0]} is set when a session starts, so only a new one gets the change."
            )

    def _org(self, root: Agent) -> Iterator[cmd.Command]:
        staff, old = Staff(self.new, self.d.settings), self.old.org
        yield cmd.Reauthorize(ROOT, staff.coordinator())
        yield from self._budget(root, old.budget if old else None, staff.org.budget)
        roles = {role["role"]: role for role in staff.roles}
        budgets = {role.role: role.budget for role in (old.agents if old else ())}
        for agent in addresses.descendants(self.d, root):
            if org_of(self.d, agent) is None:
                continue
            # The chart stays as it is until the goal is met, and so do the tools that go with it.
            own = [name for name in agent.authority.tools if name in TOOL_GROUPS["org"]]
            if (role := roles.get(agent.profile.label or "")) is None:
                yield cmd.Reauthorize(agent.id, AgentSpec("", tools=own))
                continue
            spec = AgentSpec(**role["spec"])
            yield cmd.Reauthorize(agent.id, evolve(spec, tools=[*own, *filter(is_built_in, role["tools"])]))
            yield from self._budget(agent, budgets.get(role["role"]), spec.budget)
            if self._is_changed:
                yield from self._moves(agent, agent.profile.model, role["model"])
            yield from self._profile(agent, _as_hired(spec, agent, keeps_prompt=not self._has_same_chart()))
        rules = [key for key in _FIXED_FOR_A_GOAL if old and getattr(old, key) != getattr(staff.org, key)]
        if root.programs and (rules or not self._has_same_chart()):
            what = f"org.{rules[0]}" if rules else "the org's chart, and with it the roles' prompts,"
            yield _warning(f"The change to {what} applies from the next goal.")

    def _has_same_chart(self) -> bool:
        roles = (config.org.agents if config.org else () for config in (self.old, self.new))
        return len({frozenset((role.role, role.reports_to) for role in chart) for chart in roles}) == 1

    def _with_users_grants(self, root: Agent, old: AgentSpec | None, new: AgentSpec) -> AgentSpec:
        """What the user has granted on request, or revoked, is in no config, and stays so."""

        def unrevoked(kind: str, before: Sequence[str] | None, now: Sequence[str] | None) -> list[str]:
            known = () if self.is_explicit else before or ()
            return [n for n in now or () if n not in known or kind + n in root.held or is_built_in(n)]

        held = authority.selectors(root, USE)
        requested = [name for name in self._requested_toolkits() if name in held] if held else []
        toolkits = unrevoked(USE, old.toolkits if old else None, new.toolkits)
        toolkits += [name for name in requested if authority.can_give_toolkit(self.d, USER, name)]
        grants = unrevoked(GIVE, old.grants if old else None, new.grants)
        return evolve(new, toolkits=toolkits, grants=grants, sandbox_dir=None)

    def _requested_toolkits(self) -> Iterator[str]:
        for call in (self.d.tools[key] for key in sorted(self.d.tools)):
            if (call.by, call.name) == (ROOT, "RequestToolkits") and call.outcome and call.outcome["ok"]:
                yield from accepted_arguments(self.d, call)["toolkits"]

    def _profile(self, agent: Agent, spec: AgentSpec) -> Iterator[cmd.Command]:
        changes: dict[str, Any] = {
            name: dict(getattr(spec, name) or {})
            for name in ("settings", "output_schema", "routing")
            if (getattr(spec, name) or {}) != (getattr(agent.profile, name) or {})
        }
        if spec.role_prompt != agent.profile.role_prompt:
            changes["role_prompt"] = spec.role_prompt
        if changes:
            yield cmd.Amend(agent.id, **changes)

    def _budget(self, agent: Agent, old: float | None, new: float | None) -> Iterator[cmd.Command]:
        """A top-up lasts until the file's own figure changes."""
        is_root, account = agent.id == ROOT, self.d.accounts.get(agent.id)
        is_lifted, was_lifted = (is_root and config.budget_lifted for config in (self.new, self.old))
        if new is None and not is_lifted:
            if (old is not None or was_lifted) and not self.is_explicit:
                yield _warning(
                    f"{agent.profile.label or agent.id} keeps its ceiling, or lack of one. --budget sets it."
                )
        elif self.is_explicit or (new, is_lifted) != (old, was_lifted):
            ceiling = account.budget if account else None
            is_cut = new is not None and (old is None or new < old) and not self.is_explicit
            if not (is_cut and ceiling is not None and ceiling <= to_nano(new or 0)):  # a cut never raises it
                yield cmd.SetBudget(USER, agent.id, new)

    def _moves(self, top: Agent, old: str | None, new: str | None) -> Iterator[cmd.Command]:
        """Whoever is on the model that it inherited moves too."""
        agents = (top, *addresses.descendants(self.d, top)) if old and new and new != old else ()
        return (cmd.Amend(agent.id, new) for agent in agents if agent.profile.model == old)

    def _replacements(self) -> Iterator[cmd.Amend]:
        """An agent whose model has left the config moves to the model that its llm names now."""
        d = self.d
        now = {model.llm: model.id for model in reversed(d.settings.models)}
        gone = {m.id: now[m.llm] for m in self.was.models if m.id not in d.models and m.llm in now}
        for agent in (d.agents[address] for address in (sorted(d.agents) if gone else ())):
            if not agent.ended and agent.profile.model in gone:
                yield cmd.Amend(agent.id, gone[agent.profile.model])


def _as_hired(spec: AgentSpec, agent: Agent, *, keeps_prompt: bool) -> AgentSpec:
    """With the notes and the certificate that the role was given for this goal."""
    prompt, routing = agent.profile.role_prompt, agent.profile.routing or {}
    uncertified = {tier: model for tier, model in routing.items() if tier != "certificate"}
    added = None if keeps_prompt else additions_to(prompt)
    return evolve(
        spec,
        role_prompt=prompt if added is None else spec.role_prompt + added,
        routing=routing if uncertified == (spec.routing or {}) else spec.routing,
    )


def _warning(text: str) -> cmd.Command:
    return cmd.Note(USER, "warning", text)
