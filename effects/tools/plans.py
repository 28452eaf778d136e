"""From a tool call to what it asks of the kernel."""

from conjure.effects.arguments import arguments
from conjure.effects.tools.catalog import DECLARED
from conjure.effects.turns.router import earlier_result
from conjure.kernel import commands as cmd
from conjure.kernel.events import failed
from conjure.kernel.state import State, ToolCall
from conjure.support.errors import RefusedError


def plan_tool(d: State, call: ToolCall) -> cmd.UseTool:
    """A tool with no plan is one that touches the outside world."""
    try:
        args = arguments(d, call)
        if earlier := earlier_result(d, call):
            return cmd.UseTool(call.id, None, earlier)
        plan = None if call.foreign or call.name not in DECLARED else DECLARED[call.name].plan
        if plan is None:
            return cmd.UseTool(call.id)
        planned = plan(d, call.by, args)
    except RefusedError as refusal:
        planned = failed(refusal.code, str(refusal))
    return (
        cmd.UseTool(call.id, planned)
        if isinstance(planned, cmd.Command)
        else cmd.UseTool(call.id, None, planned)
    )
