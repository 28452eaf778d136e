"""The capability rules against a simple model that shares no code with them."""

from collections import Counter, defaultdict

import pytest
from hypothesis import Phase, settings
from hypothesis.stateful import invariant, run_state_machine_as_test

from conjure import AgentSpec
from conjure.kernel import Refusal
from conjure.kernel import commands as cmd
from conjure.kernel import events as ev
from conjure.kernel.rules import addresses
from conjure.testing import SessionMachine

QUICK = settings(max_examples=25, stateful_step_count=20, phases=[Phase.generate])


class Capabilities(SessionMachine):
    def __init__(self):
        self.parent, self.alive, self.grants = {}, {"@user"}, set()
        self.rights, self.owed = Counter(), {}
        self.delivered, self.in_turns = defaultdict(list), defaultdict(list)
        super().__init__()

    def build(self):
        for parent in ("root", "root", "root/1"):
            self.spawn(parent, AgentSpec("agent", engine="scripted"))

    def holds(self, agent, address):
        if agent == "@user" or address in (agent, self.parent[agent]) or self.parent.get(address) == agent:
            return True
        return any((holder, held) == (agent, address) for holder, held, _ in self.grants)

    def may_send(self, sender, to):
        serving = self.state.agents[sender].serving
        asked = any(self.owed.get(key) == (sender, to) for key in serving)
        return to in self.alive and (self.holds(sender, to) or self.rights[sender, to] > 0 or asked)

    def submit(self, command):
        decision = super().submit(command)
        if not isinstance(decision, Refusal):
            self.learn(command, decision)
        return decision

    def learn(self, command, events):
        """Grants are learnt from the commands, so that the kernel's own account of them is not trusted."""
        if isinstance(command, cmd.Spawn):
            child = events[0].agent
            self.parent[child] = command.by
            self.alive.add(child)
            for address in command.spec.capabilities or ():
                self.grant(command.by, child, address)
        elif isinstance(command, cmd.Introduce):
            self.grant(command.by, command.child, command.capability)
        elif isinstance(command, cmd.Revoke):
            self.grants = {
                g
                for g in self.grants
                if g[:2] != (command.child, command.capability) or not f"{g[2]}/".startswith(f"{command.by}/")
            }
            while orphans := {g for g in self.grants if not self.holds(g[2], g[1])}:
                self.grants -= orphans
        for event in events:
            if isinstance(event, ev.Sent):
                self.saw(event)
            elif isinstance(event, ev.TurnStarted):
                self.in_turns[event.agent] += event.mail
            elif isinstance(event, ev.Terminated):
                self.alive -= {a for a in self.alive if f"{a}/".startswith(f"{event.agents[0]}/")}

    def grant(self, granter, holder, address):
        assert self.holds(granter, address) and holder.startswith(f"{granter}/")
        self.grants.add((holder, address, granter))

    def saw(self, sent):
        self.delivered[sent.to].append(sent.id)
        if sent.kind != "note" and self.owed.get(sent.in_reply_to) == (sent.from_, sent.to):
            del self.owed[sent.in_reply_to]
        elif not self.holds(sent.from_, sent.to):
            assert sent.kind == "note" and self.rights[sent.from_, sent.to] > 0, f"{sent} had no authority"
            self.rights[sent.from_, sent.to] -= 1
        elif sent.kind == "request":
            self.owed[sent.id] = sent.to, sent.from_
        elif sent.kind == "note":
            self.rights[sent.to, sent.from_] += 1

    @invariant()
    def agents_reach_exactly_whom_they_should(self):
        assert set(self.actors()) == self.alive - {"@user"}
        for sender in self.actors()[-3:]:
            for to in sorted(self.alive)[:5]:
                assert self.can_reach(sender, to) == self.may_send(sender, to), f"{sender} to {to}"

    @invariant()
    def inboxes_are_first_in_first_out(self):
        for address, delivered in self.delivered.items():
            assert list(self.state.mailboxes[address].inbox) == delivered
            assert self.in_turns[address] == [key for key in delivered if key in self.in_turns[address]]


@pytest.mark.slow
def test_the_kernel_agrees_with_the_model():
    run_state_machine_as_test(Capabilities, settings=QUICK)


def test_the_model_notices_a_broken_rule(monkeypatch):
    monkeypatch.setattr(addresses, "holds", lambda d, by, address: address in d.mailboxes)
    with pytest.raises(AssertionError, match="root/"):
        run_state_machine_as_test(Capabilities, settings=QUICK)


class Release(SessionMachine):
    """What a user would write."""

    def build(self):
        self.deployer = self.spawn("root", AgentSpec("deployer"))
        self.reviewer = self.spawn("root", AgentSpec("reviewer"))

    def actors(self):
        return [address for address in super().actors() if address not in ("root", self.deployer)]

    @invariant()
    def the_reviewer_never_reaches_the_deployer(self):
        assert not self.can_reach(self.reviewer, self.deployer)


class CarelessRelease(Release):
    def actors(self):
        return SessionMachine.actors(self)


@pytest.mark.slow
def test_a_users_rule_holds_until_an_untrusted_root_can_break_it():
    run_state_machine_as_test(Release, settings=settings(QUICK, max_examples=5))
    with pytest.raises(AssertionError):
        run_state_machine_as_test(CarelessRelease, settings=settings(QUICK, max_examples=200))
