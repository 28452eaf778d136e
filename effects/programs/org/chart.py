"""An org as the log holds it: the arguments of its program."""

from typing import Any

from attrs import frozen

from conjure.kernel.state import Agent, State

PREFIX = "org:"  # of the program's name; the deliberation follows
ARTIFACTS = "workspaces/root/artifacts"  # below the session's folder
SUPERSEDED = "artifact_superseded"  # the note that says where an earlier version went


@frozen
class Chart:
    managers: dict[str, str | None]  # in the order of the file

    @classmethod
    def of(cls, args: dict[str, Any]) -> "Chart":
        return cls({role["role"]: role["reports_to"] for role in args["roles"]})

    @property
    def top(self) -> str:
        return next(role for role, manager in self.managers.items() if manager is None)

    def reports(self, role: str) -> list[str]:
        return [other for other, manager in self.managers.items() if manager == role]

    def peers(self, role: str) -> list[str]:
        mine = self.managers[role]
        return [other for other, manager in self.managers.items() if manager == mine and other != role]

    def above(self, role: str) -> list[str]:
        """Nearest first."""
        chain: list[str] = []
        while (manager := self.managers[chain[-1] if chain else role]) is not None:
            chain.append(manager)
        return chain

    def top_down(self) -> list[str]:
        order, stack = [], [self.top]
        while stack:
            order.append(stack.pop())
            stack += reversed(self.reports(order[-1]))
        return order


def org_of(d: State, agent: Agent) -> dict[str, Any] | None:
    """The org in which this agent holds a role, if it does."""
    program = d.programs.get(agent.profile.scope or "")
    if program is None or not program.profile.name.startswith(PREFIX):
        return None
    args: dict[str, Any] = program.profile.args
    return args if any(role["role"] == agent.profile.label for role in args["roles"]) else None
