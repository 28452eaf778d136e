"""Everything that can happen in a session. An event records an outcome, so new policy cannot alter it."""

from collections.abc import Callable
from typing import Any, ClassVar, Literal, TypeVar

from attrs import Factory, field, frozen

from conjure.kernel.ids import USER
from conjure.kernel.models import Fault, FileVersion, Metering, Reply, ToolSchema, Usage
from conjure.kernel.spec import Settings

FORMAT_VERSION = 2
RULES_VERSION = 2  # raise it when the same command could cause other events

Outcome = dict[str, Any]  # {"ok": True, ...} or {"ok": False, "code": ..., "error": ...}
MailKind = Literal["note", "request", "reply", "failure", "paused", "question"]
Nesting = Literal["outer", "inner"]  # an outside turn whose model calls are logged, or one of those
PauseReason = Literal[
    "budget",
    "max_unpriced_tokens",
    "max_steps",
    "max_turns",
    "max_workflow_calls",
    "loop",
    "provider",
    "quota",
    "unreported",
    "approval",
    "login",
    "interrupted",
    "halt",
]
Flaw = Literal["max_tokens", "budget", "malformed", "empty", "refusal"]
ProgramKind = Literal["pure", "hosted", "script", "function"]
# `found` is the first look at a folder, or what the user has changed since the last.
FilesCause = Literal["found", "changed", "copied", "merged", "undone", "applied"]
# `session` lasts for this agent and subject, `agent` for any subject, and `everyone` for any agent too.
Verdict = Literal["once", "session", "agent", "everyone", "deny"]


def failed(code: str, error: str, **more: Any) -> Outcome:
    return {"ok": False, "code": code, "error": error, **more}


@frozen
class Event:
    wire: ClassVar[str]
    seq: int = field(default=0, kw_only=True)
    ts: int = field(default=0, kw_only=True)  # microseconds since the epoch


EVENTS: dict[str, type[Event]] = {}
E = TypeVar("E", bound=type[Event])


def wire(name: str) -> Callable[[E], E]:
    """Gives an event the name under which it is stored, which outlives any renaming of the class."""

    def register(cls: E) -> E:
        cls.wire = name
        EVENTS[name] = cls
        return cls

    return register


@frozen
class Authority:
    """The part of an agent's authority that only the user can change. Addresses and toolkits are grants."""

    tools: tuple[str, ...] = ()
    grants: tuple[str, ...] = ()  # tools that it may give but not use
    permissions: dict[str, str] = Factory(dict)
    workspace: str = "."  # relative to the root's
    models: tuple[tuple[str, ...], ...] = ()  # a model must match a pattern in each
    copy: str = USER  # whose files it works in: the user's, or an isolated agent's copy
    listed_domains_only: bool = False  # it may not even ask to fetch from others

    @property
    def folder(self) -> str:
        return self.workspace if self.copy == USER else f"{self.copy}:{self.workspace}"


# The session


@wire("session_started")
@frozen
class SessionStarted(Event):
    """The first line of every log."""

    format: int
    rules: int


@wire("configured")
@frozen
class Configured(Event):
    """Limits, catalog, prices, built-in prompts and tool schemas, from here on."""

    settings: Settings


@wire("resumed")
@frozen
class Resumed(Event):
    """A process took the session up again. Deadlines move on by the downtime."""

    downtime: int
    rules: int


@wire("pruned")
@frozen
class Pruned(Event):
    """Read mail, finished calls and ended agents left the state. The log still has them."""


@wire("refused")
@frozen
class Refused(Event):
    """A command was not permitted. Nothing else changed."""

    by: str
    action: str
    code: str
    message: str


@wire("noted")
@frozen
class Noted(Event):
    """A fact kept for readers of the log, such as a warning, a phase or a finding."""

    by: str
    kind: str
    data: Any = None


# Agents and authority


@wire("spawned")
@frozen
class Spawned(Event):
    """An agent was born. With no `authority` it has its parent's. `scope` is the program that will end it."""

    agent: str
    role_prompt: str
    engine: str
    model: str | None = None
    label: str | None = None
    authority: Authority | None = None
    output_schema: Any = None
    oneshot: bool = False
    scope: str | None = None
    phase: str | None = None
    routing: Any = None
    settings: dict[str, Any] | None = None
    output_type: Any = None  # names the Python class that its schema came from
    searches: bool = False  # each of its calls has its provider search the web


@wire("amended")
@frozen
class Amended(Event):
    """The user gave an agent another model, prompt, schema or settings. An empty mapping removes one."""

    agent: str
    model: str | None = None
    role_prompt: str | None = None
    settings: dict[str, Any] | None = None
    output_schema: dict[str, Any] | None = None
    routing: dict[str, Any] | None = None
    output_type: Any = None  # goes with a new schema


@wire("reauthorized")
@frozen
class Reauthorized(Event):
    """The user changed an agent's tools, permissions or models, or narrowed those of an ancestor."""

    agent: str
    authority: Authority


@wire("granted")
@frozen
class Granted(Event):
    """`capability` is an address, `toolkit:SELECTOR` (use and pass on) or `grant:SELECTOR` (pass on only)."""

    holder: str
    capability: str
    granter: str


@wire("revoked")
@frozen
class Revoked(Event):
    """One grant ended, directly or because the grant behind it did."""

    holder: str
    capability: str
    granter: str


@wire("suspended")
@frozen
class Suspended(Event):
    """These agents take no steps until their script claims them again, which is `on` false."""

    agents: tuple[str, ...]
    on: bool = True


@wire("terminated")
@frozen
class Terminated(Event):
    """An agent and all its live descendants ended."""

    agents: tuple[str, ...]
    by: str


# Mail


@wire("sent")
@frozen
class Sent(Event):
    """A message reached an inbox. A `reply` or `failure` closes the request that it is `in_reply_to`."""

    id: str
    from_: str
    to: str
    kind: MailKind
    body: Any = None
    in_reply_to: str | None = None
    thread_id: str | None = None  # left out when it starts a thread
    cause: str | None = None  # the request that the sender was serving
    on_right: bool = False  # a note that used up a right to reply
    tag: str | None = None
    reasoning: str | None = None
    context: Any = None  # the user's, for the tools that serve this request. No model sees it
    steers: bool = False  # the user's, to an agent at work, which reads it at its next step


@wire("mail_read")
@frozen
class MailRead(Event):
    """Messages were taken by a wait or by `Recv`."""

    mailbox: str
    mail: tuple[str, ...]


@wire("request_detached")
@frozen
class RequestDetached(Event):
    """The asker's own reply no longer waits for this request, which stays open."""

    request: str


@wire("request_dropped")
@frozen
class RequestDropped(Event):
    """A request or question closed without mail, because its asker has gone or ended the other itself."""

    request: str


@wire("wait_opened")
@frozen
class WaitOpened(Event):
    """A mailbox waits for the reply to `request`, or for `count` messages. `slot` gets the outcome."""

    wait: str
    mailbox: str
    slot: str | None = None
    request: str | None = None
    from_: str | None = None
    thread_id: str | None = None
    count: int = 1  # zero waits for the deadline alone
    target: str | None = None  # the agent whose failure or end also ends the wait


@wire("wait_ended")
@frozen
class WaitEnded(Event):
    """A wait ended, in mail or in a named cause."""

    wait: str
    outcome: Outcome


@wire("timer_set")
@frozen
class TimerSet(Event):
    """The deadline of a wait or program. During a pause there is none, and `left` is what remains."""

    timer: str
    owner: str
    deadline: int | None
    left: int = 0


# Turns and model calls


@wire("turn_started")
@frozen
class TurnStarted(Event):
    """An agent took its unread mail. `caller` is the request that it serves."""

    agent: str
    mail: tuple[str, ...]
    caller: str | None = None
    gist: str | None = None  # a digest of mail from other agents, to notice loops
    repeats: bool = False


@wire("turn_ended")
@frozen
class TurnEnded(Event):
    """A turn ended. `answer` is a final text that no reply has carried yet."""

    agent: str
    answer: Any = None
    code: str | None = None
    error: str | None = None


@wire("mail_joined")
@frozen
class MailJoined(Event):
    """An agent took the user's messages between two steps, and goes on with its turn."""

    agent: str
    mail: tuple[str, ...]


@wire("interrupted")
@frozen
class Interrupted(Event):
    """The user stopped an agent, which is no failure. Its model had written `text`, and is given `notice`."""

    agent: str
    notice: str
    text: str = ""


@wire("call_started")
@frozen
class CallStarted(Event):
    """Money is held and a model call, or an outside engine's turn, may begin.

    The request is conversation items `first` to `upto`, and has this `digest` and `size` in bytes.
    """

    call: str
    agent: str
    model: str
    attempt: int
    upto: int
    digest: str
    size: int
    max_tokens: int
    hold: int
    first: int = 0
    purpose: str = "step"  # only a step adds to the conversation
    extends: bool = False  # it begins with the last request whose tokens were reported
    lowered: bool = False  # for the budget's sake, `max_tokens` is less than the model's
    shared: bool = False  # and that was only to leave room for other agents
    outside: bool = False
    capped: bool = False  # an outside turn whose hold is also its cap
    file_tokens: int = 0  # the most that the images and PDFs in the request add to its prompt
    metering: Metering | None = None  # of an outside turn that holds nothing, as its calls are logged
    within: str | None = None  # that turn, for one of those calls. The engine wrote the request

    @property
    def is_slice(self) -> bool:
        return self.outside and not self.metering

    @property
    def nesting(self) -> Nesting | None:
        return "inner" if self.within else "outer" if self.metering else None


@wire("prompt_counted")
@frozen
class PromptCounted(Event):
    """The request with this digest has at most so many tokens, so less need be held for it."""

    agent: str
    digest: str
    tokens: int


@wire("call_progressed")
@frozen
class CallProgressed(Event):
    """What to charge for a call if it is cut off from here on. With no prompt tokens, those are estimated."""

    call: str
    usage: Usage


@wire("call_finished")
@frozen
class CallFinished(Event):
    """A reply came, and the hold was settled. One with a `flaw` is no answer, and may be `discarded`."""

    call: str
    agent: str
    reply: Reply
    charge: int
    estimated: bool = False
    unpriced: bool = False
    discarded: bool = False
    flaw: Flaw | None = None
    nesting: Nesting | None = None


@wire("call_failed")
@frozen
class CallFailed(Event):
    """An attempt gave no reply, and its hold was settled."""

    call: str
    agent: str
    fault: Fault
    charge: int = 0
    estimated: bool = False
    unpriced: bool = False
    usage: Usage | None = None
    nesting: Nesting | None = None


@wire("corrected")
@frozen
class Corrected(Event):
    """A reply was not accepted as an answer. The model is told why and goes on."""

    agent: str
    text: str
    repair: bool = False
    flaw: Flaw | None = None  # set if it was the reply that was at fault, and not what it said
    by_check: bool = False  # another model judged the answer
    calls: tuple[str, ...] = ()  # tool calls that outlast an outside engine's process; their results follow


@wire("routed")
@frozen
class Routed(Event):
    """The rest of this turn runs on `model`. `code` says why, and `certificate` is one that it revokes."""

    agent: str
    model: str
    reason: str
    code: str = "fallback"
    certificate: str | None = None


@wire("compacted")
@frozen
class Compacted(Event):
    """The reply just before this stands in for conversation items up to `upto`."""

    agent: str
    upto: int


@wire("withheld")
@frozen
class Withheld(Event):
    """From here on, the model is not sent these messages and tool results, which its provider refuses."""

    agent: str
    keys: tuple[str, ...]  # all of them, so a shorter list brings some back


@wire("memo_saved")
@frozen
class MemoSaved(Event):
    """What an outside engine needs to take its conversation up again."""

    agent: str
    memo: dict[str, Any]


# Money


@wire("budget_set")
@frozen
class BudgetSet(Event):
    """The ceiling of an agent and its subtree, in nano-dollars."""

    agent: str
    budget: int | None
    by: str


@wire("queued")
@frozen
class Queued(Event):
    """Only other calls' holds under `ceiling` are in this agent's way."""

    agent: str
    ceiling: str


@wire("dequeued")
@frozen
class Dequeued(Event):
    """The first `count` agents queued under `ceiling` may try again."""

    ceiling: str
    count: int


@wire("paused")
@frozen
class PauseBegan(Event):
    """An agent stopped, with its mail and turn intact. `ceiling` is the agent whose limit was reached."""

    agent: str
    reason: PauseReason
    ceiling: str
    message: str
    needed: int = 0  # for a budget, the least that its next call must hold, in nano-dollars


@wire("unpaused")
@frozen
class PauseEnded(Event):
    """An agent may go on, and the limit that stopped it counts from zero."""

    agent: str


@wire("tree_paused")
@frozen
class TreePaused(Event):
    """The user paused the whole tree, or with `on` false let it go on. What had begun runs to its end."""

    on: bool = True


# Tools and programs


@wire("tool_requested")
@frozen
class ToolRequested(Event):
    """An outside engine or a program asked for a tool. A `foreign` one is run by the engine itself."""

    call: str
    by: str
    name: str
    args: dict[str, Any]
    foreign: bool = False
    within: str | None = None  # the descendant in whose files it runs


@wire("tool_queued")
@frozen
class ToolQueued(Event):
    """A tool call waits for an earlier one of the same reply, or for `@user` to end a pause."""

    call: str
    behind: str


@wire("tool_started")
@frozen
class ToolStarted(Event):
    """A tool that touches the outside world was permitted and may begin."""

    call: str
    attempt: int = 1


@wire("tool_asked")
@frozen
class ToolAsked(Event):
    """A running tool call waits for the user to answer this question."""

    call: str
    question: str


@wire("tool_parked")
@frozen
class ToolParked(Event):
    """A tool call that cannot go on was stopped. It runs again once the user has answered, or logged in."""

    call: str


@wire("tool_finished")
@frozen
class ToolFinished(Event):
    """The one result of a tool call, with the file that the agent now knows, if any."""

    call: str
    outcome: Outcome
    file: FileVersion | None = None


@wire("approval_requested")
@frozen
class ApprovalRequested(Event):
    """A tool call waits for the user."""

    call: str


@wire("approval_answered")
@frozen
class ApprovalAnswered(Event):
    """The user answered. An answer that lasts covers the tool, for only `agent` and `subject` if given."""

    call: str
    verdict: Verdict
    reason: str = ""
    agent: str | None = None
    subject: str | None = None  # the argument that names a command or file; empty for all the arguments
    names_domain: bool = False  # the user saw which domain this call fetches from


@wire("approval_lapsed")
@frozen
class ApprovalLapsed(Event):
    """The answer to this call no longer holds, since its tool was denied or the workspace changed."""

    call: str


@wire("toolkit_listed")
@frozen
class ToolkitListed(Event):
    """The tools that a toolkit serves, so that a replay needs no server."""

    toolkit: str
    tools: tuple[ToolSchema, ...]
    version: str = ""
    error: str | None = None
    needs_login: bool = False


@wire("folder_listed")
@frozen
class FolderListed(Event):
    """The first of what a workspace holds, for the agents that begin to work there.

    With `agent`, it holds only the `instructions` of subfolders in which that agent has begun to work.
    """

    workspace: str
    name: str
    entries: tuple[str, ...]
    complete: bool = True
    instructions: dict[str, str] = Factory(dict)  # by path, those that the project wrote for agents
    agent: str | None = None


@wire("files_recorded")
@frozen
class FilesRecorded(Event):
    """The user's folder, or an agent's isolated `copy`, now holds this `tree`.

    `calls` are those that may have made the change, and `paths` the first that differ. `left_out` says, by
    path, why files are not in the tree, whenever that list changes. A merge took in `source_tree` of the
    copy `source`. A change of the user's was made `during` those calls, so they may not have seen it.
    """

    copy: str
    tree: str
    cause: FilesCause
    calls: tuple[str, ...] = ()
    paths: tuple[str, ...] = ()
    left_out: dict[str, str] | None = None
    source: str | None = None
    source_tree: str | None = None
    during: tuple[str, ...] = ()


@wire("connected")
@frozen
class Connected(Event):
    """A command or a fetch was let through to a domain. One that was not is `refused`."""

    call: str
    host: str
    port: int


@wire("program_started")
@frozen
class ProgramStarted(Event):
    """A program opened a scope, with a collector mailbox of the same id.

    A `pure` one resumes from its recorded answers. A `script` or durable `function` runs again, and a
    `hosted` one cannot resume. `slot` is the tool call that gets its outcome, or `@user`.
    """

    program: str
    name: str
    kind: ProgramKind
    args: Any = None
    slot: str | None = None
    in_turn: bool = False  # it blocks its owner's turn and ends with it

    @property
    def runs_again(self) -> bool:
        return self.kind in ("script", "function")


@wire("program_asked")
@frozen
class ProgramAsked(Event):
    """A pure program waits for the answer to a request, whose content has this `key`."""

    program: str
    key: str


@wire("stepped")
@frozen
class Stepped(Event):
    """The answer to a pure program's request. Format 1 has no `key`, and goes by position."""

    program: str
    outcome: Outcome
    key: str | None = None


@frozen
class ProgramRequest:
    """One call of an execution. One with an `id` waits for an answer, and `key` finds an earlier one."""

    op: str
    id: int | None = None
    key: str | None = None  # a digest of its content, and how many such came before it
    scope: str = ""
    phase: str | None = None
    data: dict[str, Any] = Factory(dict)


@frozen
class ExecutionStep:
    """What an execution did with the answer to the request `answer`, or with none by itself."""

    requests: tuple[ProgramRequest, ...] = ()
    answer: int | None = None
    agent: str | None = None  # whose answer it was
    failure: str | None = None
    withdrawn: tuple[int, ...] = ()
    reads: dict[str, Any] = Factory(dict)  # the funds that it looked at
    result: str | None = None  # a digest of what it returned
    error: dict[str, Any] | None = None


@wire("program_edited")
@frozen
class ProgramEdited(Event):
    """The user gave an open program another script."""

    program: str
    args: Any


@wire("execution_began")
@frozen
class ExecutionBegan(Event):
    """A script or durable function runs from its first line. `allowed` is what its agents get by default."""

    program: str
    allowed: dict[str, Any]


@wire("execution_stepped")
@frozen
class ExecutionStepped(Event):
    """An execution got its next answer, and made these requests."""

    program: str
    step: ExecutionStep


@wire("execution_stopped")
@frozen
class ExecutionStopped(Event):
    """A durable function was stopped before its end. Its program stays open."""

    program: str


@wire("request_served")
@frozen
class RequestServed(Event):
    """Work on a request began or went on: as a message, wait or call (its `ticket`), or as a `step`."""

    program: str
    request: int
    agent: str | None = None
    ticket: str | None = None
    step: str | None = None  # its key


@wire("step_finished")
@frozen
class StepFinished(Event):
    """What a step of the user's own Python returned or raised."""

    program: str
    step: str
    outcome: Outcome


@wire("ceiling_named")
@frozen
class CeilingNamed(Event):
    """The passive agent that holds the budget of a script's scope."""

    program: str
    key: str
    agent: str


@wire("program_expired")
@frozen
class ProgramExpired(Event):
    """A program's deadline passed: each of its waits now ends at once."""

    program: str


@wire("program_ended")
@frozen
class ProgramEnded(Event):
    """A scope closed. Its outcome went to its slot; `code` says why it failed."""

    program: str
    code: str | None = None
    error: str | None = None
    failures: int | None = None  # the jobs that it went on without, if it counts them
