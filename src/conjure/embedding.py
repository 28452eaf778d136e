"""For a host of your own that runs model-backed agents on a `Machine`. See docs/embedding.md."""

from collections.abc import Iterable

from conjure.effects.planner import Planner
from conjure.effects.tools.catalog import BUILT_IN
from conjure.effects.turns.prompts import PROMPTS
from conjure.effects.turns.request import AssistantMessage, ModelRequest, UserMessage
from conjure.effects.work import MakeCall, RunBehavior, RunScript, RunTool, StartTimer
from conjure.kernel.machine import Machine
from conjure.kernel.models import Fault, ModelInfo, Rates, Reply, ToolUse, Usage
from conjure.kernel.spec import Limits, Settings

__all__ = [
    "AssistantMessage",
    "Fault",
    "Machine",
    "MakeCall",
    "ModelInfo",
    "ModelRequest",
    "Planner",
    "Rates",
    "Reply",
    "RunBehavior",
    "RunScript",
    "RunTool",
    "StartTimer",
    "ToolUse",
    "Usage",
    "UserMessage",
    "standard_settings",
]


def standard_settings(models: Iterable[ModelInfo] = (), limits: Limits = Limits()) -> Settings:  # noqa: B008
    """With conjure's own tools and prompts."""
    return Settings(limits, tuple(models), prompts=PROMPTS, tools=BUILT_IN)
