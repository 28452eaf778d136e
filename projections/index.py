"""What left the state at each pruning, so that the tree and its costs can be shown without the whole log."""

from collections.abc import Iterable, Sequence
from typing import Any

from attrs import astuple, evolve

from conjure.kernel import events as ev
from conjure.kernel.codec import Json, from_json, to_json
from conjure.kernel.machine import Fold
from conjure.kernel.models import Usage
from conjure.kernel.state import Account, Agent, Mailbox, State
from conjure.projections.costs import Charges, Ledger, Tally

_NO_AUTHORITY = ev.Authority()


class Index:
    """Follows a log from its start or from a pruning, and gives one part at each later pruning."""

    def __init__(self, d: State) -> None:
        self._since, self.charges = d.pruned, Charges(d)

    def take(self, fold: Fold) -> Json:
        agents = [
            (
                to_json(a.profile),
                a.turns,
                a.children,
                a.failure,
                box.unread_count,
                account and to_json(account),
            )
            for a, account, box in fold.retired
        ]
        charges = [(*key, *astuple(tally)) for key, tally in self.charges.tallies.items()]
        part = {"since": self._since, "agents": agents, "charges": charges}
        self._since, self.charges.tallies = fold.view.seq, {}
        return part


class Outline:
    """A state with every agent that there ever was, and every charge. It lacks old mail and conversations."""

    def __init__(self, state: State, parts: Sequence[Json]) -> None:
        agents, boxes, accounts = dict(state.agents), dict(state.mailboxes), dict(state.accounts)
        for born, turns, children, failure, unread, account in (row for p in parts for row in p["agents"]):
            profile: ev.Spawned = from_json(born, ev.Spawned)
            address = profile.agent
            agents[address] = Agent(
                address, profile, _NO_AUTHORITY, True, None, turns, (), None, failure, children
            )
            boxes[address] = Mailbox(pruned_unread=unread)
            if account is not None:
                accounts[address] = from_json(account, Account)
        whole = evolve(state, agents=agents, mailboxes=boxes, accounts=accounts)
        self._fold, self.ledger = Fold(whole, keeps_past=True), Ledger(whole)
        self.view = self._fold.view
        for row in (row for part in parts for row in part["charges"]):
            self.ledger.charges.count(row[0], row[1], _tally(*row[2:]))

    def add(self, event: ev.Event) -> None:
        self._fold.add(event)
        self.ledger.add(event)

    def extend(self, events: Iterable[ev.Event]) -> None:
        for event in events:
            self.add(event)


def _tally(calls: int, charge: int, estimated: int, unpriced: int, usage: list[int], *more: Any) -> Tally:
    return Tally(calls, charge, estimated, unpriced, Usage(*usage), *more)
