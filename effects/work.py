"""The effects that a machine hands to its host, each with its inputs and the command that reports it."""

from typing import Any

from attrs import frozen

from conjure.effects.turns.request import ModelRequest
from conjure.kernel.commands import CallModel, EndTurn
from conjure.kernel.events import CallStarted
from conjure.kernel.machine import Effect
from conjure.kernel.models import ModelInfo
from conjure.kernel.state import Agent, Envelope, Measured, ToolCall, Work


@frozen
class RunBehavior(Effect):
    """A scripted agent's turn. Report `EndTurn` or `FailTurn`."""

    agent: Agent
    mail: list[Envelope]


@frozen
class PrepareCall(Effect):
    """Only for a host that asked for it. Call `Machine.proceed` once the model's endpoint has room."""

    work: Work
    agent: Agent
    model: ModelInfo | None
    lists_folder: bool  # report `ListFolder` first
    files_used: tuple[str, ...] = ()  # and for their folders, if those have instructions


@frozen
class CheckAnswer(Effect):
    """Only where calls are prepared. Report `ending`, or `RejectAnswer` if its class rejects `value`."""

    ending: EndTurn
    output_type: Any
    value: Any


@frozen
class CountTokens(Effect):
    """Only from `Machine.proceed`. Report `CountPrompt`, and proceed again."""

    command: CallModel
    request: ModelRequest
    measured: Measured | None  # the request that this one begins with


@frozen
class MakeCall(Effect):
    """A model call, or an outside engine's turn, whose money is held. Report `FinishCall` or `FailCall`."""

    call: CallStarted
    request: ModelRequest


@frozen
class RunTool(Effect):
    """A permitted call that touches the outside world. Report `FinishTool`."""

    call: ToolCall
    agent: Agent
    args: dict[str, Any]  # checked against its schema
    place: Agent  # in whose folder it runs


@frozen
class CopyFiles(Effect):
    """An isolated agent needs its copy of the files of `source`. Report `RecordFiles` or `FailCopy`."""

    agent: Agent
    source: str


@frozen
class RunScript(Effect):
    """The program `key` is a script, or a durable function that its caller runs. Report `EndProgram`."""


@frozen
class StartTimer(Effect):
    """Report `Expire` at the deadline."""

    timer: str
    deadline: int
