"""Everything that can be asked of the kernel. `by` is an agent, a program's collector or `@user`."""

from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

from attrs import Factory, frozen

from conjure.kernel.events import ExecutionStep, FilesCause, Outcome, ProgramKind, Verdict
from conjure.kernel.models import Fault, FileVersion, Reply, ToolSchema, Usage
from conjure.kernel.spec import AgentSpec, Settings


@frozen
class Command:
    wire: ClassVar[str]


COMMANDS: dict[str, type[Command]] = {}
C = TypeVar("C", bound=type[Command])


def wire(name: str) -> Callable[[C], C]:
    def register(cls: C) -> C:
        cls.wire = name
        COMMANDS[name] = cls
        return cls

    return register


# What agents, programs and the user do


@wire("spawn")
@frozen
class Spawn(Command):
    by: str
    spec: AgentSpec
    under: str | None = None  # a script's worker on the `program` engine, which serves as a nested ceiling
    output_type: Any = None


@wire("send")
@frozen
class Send(Command):
    by: str
    to: str
    body: Any = None
    ask: bool = False
    thread_id: str | None = None
    in_reply_to: str | None = None
    aside: bool = False  # a note, even to a collector that awaits a reply
    tag: str | None = None
    reasoning: str | None = None
    context: Any = None
    queue: bool = False  # the user's message waits for a turn of its own


@wire("call")
@frozen
class Call(Command):
    """Asks an agent, or a new one made from `spec`, and waits for the reply."""

    by: str
    body: Any = None
    to: str | None = None
    spec: AgentSpec | None = None
    timeout_s: float | None = None
    apart: bool = False  # no link in the caller's chain of requests, so it hurries no reply along that chain
    tag: str | None = None
    reasoning: str | None = None
    context: Any = None
    output_type: Any = None


@wire("recv")
@frozen
class Recv(Command):
    by: str


@wire("wait_for")
@frozen
class WaitFor(Command):
    """Waits for `count` messages; with none it sleeps. A collector takes all that are there."""

    by: str
    from_: str | None = None
    thread_id: str | None = None
    count: int = 1
    timeout_s: float | None = None


@wire("introduce")
@frozen
class Introduce(Command):
    by: str
    child: str
    capability: str


@wire("revoke")
@frozen
class Revoke(Command):
    """Takes back an address or a toolkit."""

    by: str
    child: str
    capability: str


@wire("grant_toolkits")
@frozen
class GrantToolkits(Command):
    by: str
    child: str
    toolkits: tuple[str, ...]


@wire("request_toolkits")
@frozen
class RequestToolkits(Command):
    by: str
    toolkits: tuple[str, ...]
    reason: str = ""


@wire("terminate")
@frozen
class Terminate(Command):
    by: str
    address: str


@wire("interrupt")
@frozen
class Interrupt(Command):
    by: str
    address: str
    written: dict[str, str] | None = None  # by model call, its text so far. The host fills it in


@wire("wake")
@frozen
class Wake(Command):
    """A script claims a worker that has been suspended since the session resumed."""

    by: str
    address: str


@wire("peek")
@frozen
class Peek(Command):
    by: str
    address: str


@wire("list_inbox")
@frozen
class ListInbox(Command):
    by: str


@wire("set_budget")
@frozen
class SetBudget(Command):
    """Sets a descendant's ceiling in USD, or with `add` raises it. Only the user can lift one."""

    by: str
    address: str
    usd: float | None
    add: bool = False


@wire("note")
@frozen
class Note(Command):
    by: str
    kind: str
    data: Any = None


@wire("request_tool")
@frozen
class RequestTool(Command):
    by: str
    name: str
    args: dict[str, Any]
    foreign: bool = False
    within: str | None = None  # an isolated descendant, in whose files it is to run


@wire("start_program")
@frozen
class StartProgram(Command):
    by: str
    name: str
    args: Any = None
    kind: ProgramKind = "pure"
    timeout_s: float | None = None
    report: bool = False  # its outcome goes to the user, as its owner's answer


@wire("end_program")
@frozen
class EndProgram(Command):
    program: str
    outcome: Outcome


@wire("ask_user")
@frozen
class AskUser(Command):
    by: str
    text: str
    call: str | None = None  # the running tool call that asks


@wire("search")
@frozen
class Search(Command):
    """Has a new agent search the web with its provider's own tool, and waits for what it finds."""

    by: str
    query: str
    role_prompt: str


@wire("withdraw")
@frozen
class Withdraw(Command):
    """Gives up a question, a wait, or a tool call that awaits approval."""

    by: str
    ticket: str


@wire("reject")
@frozen
class Reject(Command):
    """Stands in for a command that could not be written down, such as one whose body is not JSON."""

    by: str
    action: str
    code: str
    message: str


# What only the user does


@wire("configure")
@frozen
class Configure(Command):
    settings: Settings


@wire("resume")
@frozen
class Resume(Command):
    """Settles what was in flight when the last process stopped, and lifts pauses other than for money."""

    inherited: int = 0  # in a fork, how many events are its source's, which pays for the calls begun in them
    # A service that goes on by itself says for how long nobody ran the session. It lifts no pause of
    # the user's or of a limit, since the user has not acted.
    unattended_for: int | None = None


@wire("pause")
@frozen
class Pause(Command):
    """Stops the whole tree between steps."""


@wire("unpause")
@frozen
class Unpause(Command):
    """Lifts the user's pause, and every other that is not for money."""


@wire("halt")
@frozen
class Halt(Command):
    """Settles what is in flight before a clean stop."""


@wire("prune")
@frozen
class Prune(Command):
    """Takes what is finished out of the state, which keeps a long session small."""


@wire("amend")
@frozen
class Amend(Command):
    address: str
    model: str | None = None
    role_prompt: str | None = None
    settings: dict[str, Any] | None = None
    output_schema: dict[str, Any] | None = None
    routing: dict[str, Any] | None = None
    output_type: Any = None


@wire("reauthorize")
@frozen
class Reauthorize(Command):
    """Gives a live agent the tools, permissions, toolkits and models of `spec`, and narrows its subtree."""

    address: str
    spec: AgentSpec


@wire("edit_program")
@frozen
class EditProgram(Command):
    program: str
    args: Any


@wire("forget_approvals")
@frozen
class ForgetApprovals(Command):
    """The workspace is another one, so no earlier answer covers what a call would now do."""


@wire("answer")
@frozen
class Answer(Command):
    call: str
    verdict: Verdict
    reason: str = ""


# Where an action comes from, and so where its outcome goes


@wire("act")
@frozen
class Act(Command):
    """A Python behaviour uses the tool `tool`, during its turn number `turn`, or with 0 between turns."""

    agent: str
    turn: int
    tool: str
    action: Command


@wire("use_tool")
@frozen
class UseTool(Command):
    """Carries out a tool call: by an `action`, by a ready `outcome`, or with neither in the outside world."""

    call: str
    action: Command | None = None
    outcome: Outcome | None = None


@wire("step")
@frozen
class Step(Command):
    program: str
    action: Command
    key: str | None = None  # a digest of the action


@wire("serve")
@frozen
class Serve(Command):
    """Begins the work for a request of an execution, or takes up work that an earlier one began."""

    program: str
    request: int
    action: Command | None = None
    agent: str | None = None
    ticket: str | None = None
    step: str | None = None


# Progress that a host reports


@wire("start_turn")
@frozen
class StartTurn(Command):
    agent: str


@wire("join_mail")
@frozen
class JoinMail(Command):
    agent: str


@wire("end_turn")
@frozen
class EndTurn(Command):
    """With `request`, the answer closes that request even if replies are still owed to the agent."""

    agent: str
    turn: int
    answer: Any = None
    request: str | None = None
    tag: str | None = None
    reasoning: str | None = None


@wire("fail_turn")
@frozen
class FailTurn(Command):
    agent: str
    turn: int
    code: str
    error: str


@wire("call_model")
@frozen
class CallModel(Command):
    agent: str
    model: str
    upto: int
    digest: str
    size: int  # bytes, which bound the tokens from above
    max_tokens: int
    first: int = 0
    purpose: str = "step"
    extends: bool = False
    file_tokens: int = 0


@wire("call_for_engine")
@frozen
class CallForEngine(Command):
    """An outside engine asks to make a call in its turn, `within`. The rest is as in `CallModel`."""

    agent: str
    within: str
    model: str
    digest: str
    size: int
    max_tokens: int
    extends: bool = False
    file_tokens: int = 0
    thinking: int = 0  # tokens that the cap must leave for it

    def as_call(self) -> CallModel:
        described = self.digest, self.size, self.max_tokens
        return CallModel(self.agent, self.model, 0, *described, 0, "engine", self.extends, self.file_tokens)


@wire("report_engine_call")
@frozen
class ReportEngineCall(Command):
    """An outside engine has made a call without asking."""

    agent: str
    within: str
    model: str
    usage: Usage


@wire("count_prompt")
@frozen
class CountPrompt(Command):
    agent: str
    digest: str
    tokens: int


@wire("report_progress")
@frozen
class ReportProgress(Command):
    call: str
    attempt: int
    usage: Usage


@wire("finish_call")
@frozen
class FinishCall(Command):
    call: str
    attempt: int
    reply: Reply
    cost: int | None = None  # what an outside engine reports
    capped: bool = False


@wire("fail_call")
@frozen
class FailCall(Command):
    call: str
    attempt: int
    fault: Fault
    usage: Usage | None = None
    cost: int | None = None


@wire("correct")
@frozen
class Correct(Command):
    agent: str
    text: str


@wire("reject_answer")
@frozen
class RejectAnswer(Command):
    """The answer fits its schema, and the Python class behind that schema does not take it."""

    agent: str
    problem: str


@wire("route")
@frozen
class Route(Command):
    agent: str
    model: str
    reason: str
    code: str = "fallback"
    certificate: str | None = None


@wire("save_memo")
@frozen
class SaveMemo(Command):
    agent: str
    memo: dict[str, Any]


@wire("finish_tool")
@frozen
class FinishTool(Command):
    call: str
    text: str
    is_error: bool = False
    file: FileVersion | None = None
    value: Any = None  # the same as data, for a program
    files: Any = None  # references to the images and documents that come with it


@wire("need_login")
@frozen
class NeedLogin(Command):
    """A server turned this call away, unrun. `how` tells the user what to do."""

    call: str
    how: str


@wire("lose_tool")
@frozen
class LoseTool(Command):
    """Whatever ran the tool has gone, so its outcome is unknown."""

    call: str
    why: str


@wire("list_toolkit")
@frozen
class ListToolkit(Command):
    toolkit: str
    tools: tuple[ToolSchema, ...]
    version: str = ""
    error: str | None = None
    needs_login: bool = False


@wire("list_folder")
@frozen
class ListFolder(Command):
    workspace: str
    name: str
    entries: tuple[str, ...]
    complete: bool = True
    instructions: dict[str, str] = Factory(dict)
    agent: str | None = None


@wire("record_files")
@frozen
class RecordFiles(Command):
    copy: str
    tree: str
    cause: FilesCause
    calls: tuple[str, ...] = ()
    paths: tuple[str, ...] = ()
    left_out: dict[str, str] | None = None
    source: str | None = None
    source_tree: str | None = None
    during: tuple[str, ...] = ()


@wire("fail_copy")
@frozen
class FailCopy(Command):
    copy: str
    error: str


@wire("connect")
@frozen
class Connect(Command):
    """The tool call `call` wants to reach a domain."""

    by: str
    call: str
    host: str
    port: int


@wire("begin_execution")
@frozen
class BeginExecution(Command):
    program: str
    allowed: dict[str, Any]


@wire("step_execution")
@frozen
class StepExecution(Command):
    program: str
    step: ExecutionStep
    starts: tuple[int, ...] = ()  # of its requests, the steps that begin at once


@wire("stop_execution")
@frozen
class StopExecution(Command):
    program: str


@wire("finish_step")
@frozen
class FinishStep(Command):
    program: str
    step: str
    outcome: Outcome


@wire("name_ceiling")
@frozen
class NameCeiling(Command):
    program: str
    key: str
    agent: str


@wire("expire")
@frozen
class Expire(Command):
    timer: str
