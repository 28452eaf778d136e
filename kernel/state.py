"""The value that a log folds to. Tables are keyed by id; sort one before its order can reach an event."""

import hashlib
from collections.abc import Mapping
from typing import Any, Literal

import orjson
from attrs import Factory, frozen
from pyrsistent import PMap, PSet, PVector, pmap, pset, pvector

from conjure.kernel.commands import CallModel
from conjure.kernel.events import (
    Authority,
    CallStarted,
    FolderListed,
    MailKind,
    Outcome,
    PauseBegan,
    ProgramStarted,
    PromptCounted,
    Routed,
    Spawned,
    Stepped,
    TimerSet,
    ToolkitListed,
    WaitOpened,
)
from conjure.kernel.models import BYTES_PER_TOKEN, ModelInfo, Reply, Usage
from conjure.kernel.spec import Settings
from conjure.support.approval_text import describe
from conjure.support.records import replace, span
from conjure.support.urls import domain_of
from conjure.support.values import copy_of

LOGIN = "login"
DOMAIN = "domain"  # as a tool's subject, that of its `url`
_MAP: PMap[Any, Any] = pmap()
_SET: PSet[Any] = pset()
_VECTOR: PVector[Any] = pvector()


@frozen
class Envelope:
    """One message. `ts` is in microseconds since the epoch."""

    msg_id: str
    from_: str
    to: str
    thread_id: str
    in_reply_to: str | None
    body: Any
    ts: int
    kind: MailKind = "note"
    cause: str | None = None
    tag: str | None = None
    reasoning: str | None = None
    context: Any = None  # of the user's request that it serves
    steers: bool = False  # the user sent it to an agent at work, which reads it at its next step


@frozen
class Mailbox:
    inbox: PVector[str] = _VECTOR
    cursor: int = 0
    taken: PSet[str] = _SET  # read ahead of the cursor
    sent: int = 0
    asked: PSet[str] = _SET  # an agent's open requests to others
    waits: tuple[str, ...] = ()
    waited: int = 0
    pruned: int = 0  # how many of its messages have left the state
    pruned_unread: int = 0

    @property
    def unread_count(self) -> int:
        return len(self.inbox) - self.cursor - len(self.taken) + self.pruned_unread

    @property
    def has_unread(self) -> bool:
        return self.cursor < len(self.inbox)


@frozen
class OpenRequest:
    """An open request. It is also the right to reply to it."""

    asker: str
    agent: str
    blocks: bool = True  # the asker's own reply waits for it
    told: bool = False  # the asker has heard of a pause
    joined: str | None = None  # the request that it came in the middle of, whose reply is also its own


@frozen
class Aside:
    """The reply to a call that was not a step: a summary, a classification or a check."""

    purpose: str
    text: str


@frozen
class Turn:
    number: int
    mail: tuple[str, ...]
    caller: str | None = None
    step: int = 1
    step_floor: int = 1  # max_steps counts from here
    attempt: int = 0
    faults: int = 0
    overflows: int = 0
    repairs: int = 0
    flaws: int = 0  # replies in a row that were no answer
    outgrown: int = 0  # the lowered cap that this step's last reply did not fit
    call: str | None = None  # in flight
    inner: str | None = None  # in flight within that, if it is an outside engine's turn
    progress: Usage | None = None  # of the innermost
    queued: bool = False
    final: bool = False  # the model's last reply asked for no tool
    tools: tuple[str, ...] = ()  # unfinished, in order
    requested: int = 0
    routes: tuple[Routed, ...] = ()
    asides: tuple[Aside, ...] = ()


@frozen
class Agent:
    id: str
    profile: Spawned
    authority: Authority
    ended: bool = False
    turn: Turn | None = None
    turns: int = 0
    serving: tuple[str, ...] = ()  # open requests that it has read
    answer: Any = None
    failure: str | None = None  # of its latest turn
    children: int = 0
    held: PMap[str, tuple[str, ...]] = _MAP  # capability -> who granted it
    programs: tuple[str, ...] = ()
    programs_started: int = 0
    program_failures: int | None = None  # as its latest program counted them
    suspended: bool = False
    interrupted: bool = False  # the user stopped its latest turn
    files: PMap[str, str] = _MAP  # path -> the digest of the version that it knows


@frozen
class MailItem:
    mail: tuple[str, ...]
    joined: bool = False  # in the middle of a turn


@frozen
class Correction:
    text: str
    rejects: bool = True  # what the agent had answered, so that a new attempt begins
    by_check: bool = False
    calls: tuple[str, ...] = ()


@frozen
class GrantChange:
    """A grant came, or went."""

    capability: str
    held: bool


@frozen
class ModelReply:
    """A model's reply."""

    call: str
    model: str
    reply: Reply
    digest: str = ""  # of its request. Its thinking is valid only after exactly that

    @property
    def tool_calls(self) -> tuple[str, ...]:
        """The id of each of its tool uses' calls, which holds the result."""
        return tuple(f"{self.call}.{index}" for index in range(len(self.reply.tool_uses)))


Item = MailItem | Correction | GrantChange | ModelReply


@frozen
class Measured:
    """A request whose tokens were reported."""

    digest: str
    size: int
    usage: Usage
    ts: int
    file_tokens: int = 0


UNMEASURED = Measured("", 0, Usage(), 0)


@frozen
class Conversation:
    items: PVector[Item] = _VECTOR
    dropped: int = 0  # items that were pruned from before those. Positions count them too
    first: int = 0  # earlier items were compacted, or are kept by an outside engine
    summary: str = ""
    kept: tuple[str, ...] = ()  # the compacted mail that is still shown: the user's, and open requests
    measured: Measured | None = None  # the latest
    counted: PromptCounted | None = None
    thinking_from: int = 0  # the vendor rejected the thinking of earlier items
    withheld: tuple[str, ...] = ()  # messages and tool calls whose content the vendor refuses
    windows: dict[str, int] = Factory(dict)  # by model, as overflows have shown them
    squeeze: int = 0  # how often overflows have halved its excerpts, which stay so until it is compacted
    folder: FolderListed | None = None  # as it was at the first call
    subfolders: tuple[tuple[int, FolderListed], ...] = ()  # each after that many items
    epoch: int = 0
    turns: int = 0  # since the user last spoke
    gists: tuple[str, ...] = ()
    repeats: int = 0
    memo: dict[str, Any] = Factory(dict)

    @property
    def length(self) -> int:
        return self.dropped + len(self.items)

    def between(self, first: int, upto: int | None = None) -> list[Item]:
        return span(self.items, first - self.dropped, None if upto is None else upto - self.dropped)

    def likely_tokens(self, call: CallModel | CallStarted, bytes_per_token: int = BYTES_PER_TOKEN) -> int:
        """In a call's prompt. What was measured before is known, and the rest is estimated."""
        known = self.measured if call.extends and self.measured else UNMEASURED
        files = call.file_tokens - known.file_tokens
        return known.usage.prompt + (call.size - known.size) // bytes_per_token + files


@frozen
class Account:
    """Nano-dollars. All but `own` and `own_usage` cover the agent's whole subtree."""

    budget: int | None = None
    own: int = 0
    own_usage: Usage = Usage()
    total: int = 0
    usage: Usage = Usage()
    estimated: int = 0  # the part of `total` that is an estimate
    unpriced: int = 0  # calls whose price is unknown
    unpriced_tokens: int = 0  # theirs, other than cache reads, since max_unpriced_tokens last stopped them
    longest_reply: int = 0  # in tokens
    held: int = 0
    sliced: int = 0  # the part of `held` that outside turns hold
    queue: tuple[str, ...] = ()


NO_ACCOUNT = Account()


@frozen
class ToolCall:
    id: str
    by: str
    name: str
    args: dict[str, Any]
    status: Literal["new", "asking", "approved", "running", "waiting", "done"] = "new"
    attempt: int = 0
    outcome: Outcome | None = None
    problem: str | None = None
    foreign: bool = False
    behind: str | None = None  # the earlier call that it waits for
    within: str | None = None
    awaits: str | None = None  # a question to the user, or `LOGIN`
    answers: tuple[tuple[str, Any], ...] = ()  # the user's, each after its question
    is_domain_approved: bool = False

    def coverage(self, agent: str | None, subject: str | None) -> str:
        """The key of a lasting approval of this call. What is None is left open."""
        covered = "*"
        if subject is not None:
            shown = self.args.get(subject) if subject else self.args
            shown = domain_of(self.args.get("url")) if subject == DOMAIN else shown
            covered = hashlib.sha256(orjson.dumps(shown, option=orjson.OPT_SORT_KEYS)).hexdigest()
        return f"{self.name} {agent or '*'} {covered}"


@frozen
class Approval:
    """A tool call that waits for the user."""

    call: str
    agent: str
    tool: str
    args: dict[str, Any]
    label: str | None  # the agent's
    folder: str  # where it works, below the root's workspace
    subject: str  # what an answer for the session covers
    context: Any  # of the request that it serves
    seq: int
    ts: int

    @property
    def text(self) -> str:
        """The command, the diff or the arguments."""
        return describe(self.tool, self.args)


@frozen
class Question:
    """A question that waits for the user's answer."""

    id: str
    asker: str
    text: str
    ts: int
    call: str | None = None  # the tool call that asks


@frozen
class Files:
    """Trees of the user's folder, or of an isolated copy. Both are None until the copy has been made."""

    tree: str | None = None
    base: str | None = None  # what its changes count from: how it began, or how its parent last merged it


@frozen
class Program:
    profile: ProgramStarted
    answers: PVector[Stepped] = _VECTOR
    asked: str | None = None  # the key of the request that a pure one waits on
    steps: tuple[str, ...] = ()  # those of a durable function that are running
    workers: PVector[str] = _VECTOR
    spawned: int = 0
    live: int = 0
    asking: int = 0
    floor: int = 0  # workers spawned before the latest resume
    calls: int = 0  # workers that take turns, spawned since then
    tools: tuple[str, ...] = ()
    requested: int = 0
    expired: bool = False


WorkKind = Literal["turn", "step", "use", "program", "behavior", "call", "tool", "copy", "script", "timer"]


@frozen
class Work:
    """Something that the host owes. If its value changes or it goes, the host drops what it had begun.

    `effects.planner` gives the command for a `turn`, `step`, `use` or `program`. The rest touch the outside
    world. `mark` tells one round from the next; for a timer it is the deadline.
    """

    kind: WorkKind
    subject: str
    mark: int = 0


@frozen
class State:
    seq: int = 0  # how many events were folded
    now: int = 0
    rules: int = 0
    epoch: int = 0  # how often the user has spoken
    alive: int = 0
    pruned: int = 0  # `seq` when it was last pruned
    is_paused: bool = False  # by the user: no turn, step or tool call begins
    settings: Settings = Settings()
    agents: Mapping[str, Agent] = _MAP
    labels: Mapping[str, str] = _MAP  # "parent label" -> child
    mailboxes: Mapping[str, Mailbox] = _MAP
    messages: Mapping[str, Envelope] = _MAP
    requests: Mapping[str, OpenRequest] = _MAP
    rights: Mapping[str, int] = _MAP  # "holder sender" -> notes that it may still answer
    waits: Mapping[str, WaitOpened] = _MAP
    watchers: Mapping[str, tuple[str, ...]] = _MAP  # agent -> waits on it
    timers: Mapping[str, TimerSet] = _MAP
    conversations: Mapping[str, Conversation] = _MAP
    calls: Mapping[str, CallStarted] = _MAP  # in flight
    accounts: Mapping[str, Account] = _MAP
    pauses: Mapping[str, PauseBegan] = _MAP
    tools: Mapping[str, ToolCall] = _MAP
    approvals: Mapping[str, Approval] = _MAP
    questions: Mapping[str, Question] = _MAP
    standing: Mapping[str, str] = _MAP  # what a lasting approval covers -> its call
    toolkits: Mapping[str, ToolkitListed] = _MAP
    folders: Mapping[str, FolderListed] = _MAP
    files: Mapping[str, Files] = _MAP  # by copy
    programs: Mapping[str, Program] = _MAP  # open ones
    work: Mapping[str, Work] = _MAP

    @property
    def models(self) -> dict[str, ModelInfo]:
        return self.settings.models_by_id


def context_of(s: State, agent: Agent) -> Any:
    """What the user gave with the request that an agent is working on. Never another request's."""
    if agent.turn and agent.turn.caller:
        return s.messages[agent.turn.caller].context
    contexts = [s.messages[key].context for key in agent.serving]
    return contexts[0] if contexts and contexts.count(contexts[0]) == len(contexts) else None


def questions_of(s: State, address: str) -> list[str]:
    """Those that an agent or a program has put to the user itself, and not through a running tool."""
    return sorted(one.id for one in s.questions.values() if one.asker == address and not one.call)


def open_calls(s: State, agent: Agent) -> list[str]:
    """Its own unfinished tool calls, and those of its programs."""
    of_programs = (key for program in agent.programs for key in s.programs[program].tools)
    return [*(agent.turn.tools if agent.turn else ()), *of_programs]


def unshared(record: Any) -> Any:
    """A record whose bodies are its own, so that whoever changes them does not change the run."""
    for name in _BODIES.get(type(record), ()):
        if isinstance(body := getattr(record, name), dict | list):
            record = replace(record, **{name: copy_of(body)})
    return record


_BODIES = {
    Envelope: ("body", "context"),
    Approval: ("args", "context"),
    Agent: ("answer",),
    ToolCall: ("args", "outcome"),
}
