"""A Hypothesis state machine over the real kernel, for users to extend with rules of their own."""

import orjson

from conjure.effects.tools.catalog import BUILT_IN

from conjure.testing.strategies import commands  # isort: skip (it says what to install if Hypothesis is missing)

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from conjure.effects.admission import admitted
from conjure.kernel import commands as cmd
from conjure.kernel import events as ev
from conjure.kernel.codec import decode_event, encode_event
from conjure.kernel.decision import Refusal, decide, fold
from conjure.kernel.ids import ROOT, USER
from conjure.kernel.rules import authority
from conjure.kernel.spec import AgentSpec, Settings
from conjure.kernel.state import State
from conjure.testing.invariants import check_invariants


class SessionMachine(RuleBasedStateMachine):
    """Agents try every command in any order. Override `build` for your tree, and add invariants."""

    session_settings = Settings(tools=BUILT_IN)
    root_spec = AgentSpec("root", engine="scripted")

    def __init__(self) -> None:
        super().__init__()
        self.state = self._refolded = State()
        self.log: list[ev.Event] = []
        self.submit(cmd.Configure(self.session_settings))
        self.spawn(USER, self.root_spec)
        self.build()

    def build(self) -> None:
        """Set up the agents under test here. The root exists already."""

    def actors(self) -> list[str]:
        """Who tries commands: by default, every live agent. Leave out those that you trust."""
        return sorted(address for address, agent in self.state.agents.items() if not agent.ended)

    def submit(self, command: cmd.Command) -> tuple[ev.Event, ...] | Refusal:
        decision = decide(self.state, admitted(command, self.state.settings.limits), self.state.now + 1)
        events = decision.events if isinstance(decision, Refusal) else decision
        self.log += events
        self.state = fold(events, self.state)
        stored = (orjson.loads(orjson.dumps(encode_event(event))) for event in events)
        self._refolded = fold(map(decode_event, stored), self._refolded)
        return decision

    def spawn(self, parent: str, spec: AgentSpec) -> str:
        decision = self.submit(cmd.Spawn(parent, spec))
        assert not isinstance(decision, Refusal), decision.message
        return next(event.agent for event in decision if isinstance(event, ev.Spawned))

    def can_reach(self, sender: str, address: str) -> bool:
        """Whether a message from `sender` would be delivered now, on a grant or on a right to reply."""
        return not isinstance(decide(self.state, cmd.Send(sender, address, ""), self.state.now), Refusal)

    def can_use(self, agent: str, tool: str) -> bool:
        held = self.state.agents[agent]
        return (
            authority.can_use(self.state, held, tool)
            and authority.permission(self.state, held.authority, tool) != "deny"
        )

    @precondition(lambda self: self.actors())
    @rule(data=st.data())
    def an_agent_acts(self, data: st.DataObject) -> None:
        for _ in range(3):
            if actors := self.actors():
                self.submit(data.draw(commands(self.state, by=actors)))

    @rule(data=st.data())
    def a_turn_begins_or_ends(self, data: st.DataObject) -> None:
        owed = sorted(key for key, work in self.state.work.items() if work.kind in ("turn", "behavior"))
        agent = self.state.agents[data.draw(st.sampled_from(owed or [ROOT]))]
        if not owed:
            self.submit(cmd.Send(USER, ROOT, "go"))
        elif agent.turn is None:
            self.submit(cmd.StartTurn(agent.id))
        elif data.draw(st.booleans()):
            self.submit(cmd.FailTurn(agent.id, agent.turn.number, "failed", "it raised"))
        else:
            self.submit(cmd.EndTurn(agent.id, agent.turn.number, "done"))

    @invariant()
    def the_kernel_keeps_its_promises(self) -> None:
        check_invariants(self.state)
        assert self._refolded == self.state, "the stored log folds to another state"
