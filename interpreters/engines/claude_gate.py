"""Stands before each of Claude Code's own tools: the kernel decides, and the workspace bounds it."""

import asyncio
import re
import shlex
from typing import Any

from conjure.interpreters.engines.bridge import SERVER_NAME
from conjure.interpreters.engines.contract import OutsideTurn, TurnHost
from conjure.interpreters.tools.base import ToolError
from conjure.interpreters.tools.shell import Shell
from conjure.interpreters.tools.workspace import Workspace
from conjure.kernel.spec import TOOL_GROUPS


class Gate:
    def __init__(self, turn: OutsideTurn, host: TurnHost, shell: Shell) -> None:
        self.workspace = Workspace(turn.workspace, turn.protection, turn.top)
        self.tools = [name for name in TOOL_GROUPS["filesystem"] if name in turn.native]
        self.passed: set[str] = set()
        self._turn, self._host, self._shell = turn, host, shell
        self._calls: dict[str, str | None] = {}  # Claude's id for a call: ours, or None if it was refused

    async def before_tool(self, event: Any, use: str | None, context: Any) -> Any:
        """A PreToolUse hook. The permission callback would not do: it never sees a command such as `ls`."""
        use = event["tool_use_id"]
        try:
            verdict = {
                "permissionDecision": "allow",
                **await self._admit(use, event["tool_name"], event["tool_input"]),
            }
            self.passed.add(use)
        except ToolError as refusal:
            verdict = {"permissionDecision": "deny", "permissionDecisionReason": str(refusal)}
        return {"hookSpecificOutput": {"hookEventName": "PreToolUse", **verdict}}

    def after_tool(self, use: str, name: str, args: dict[str, Any], text: str, is_error: bool) -> None:
        if call := self._calls.get(use):
            self._calls[use] = None
            self._host.finish_tool(call, text, is_error)
        elif use not in self._calls and use not in self.passed:  # refused before the kernel heard of it
            self._host.observe(name, self._in_our_terms(args), text, is_error)

    async def _admit(self, use: str, name: str, args: dict[str, Any]) -> dict[str, Any]:
        if name.startswith(f"mcp__{SERVER_NAME}__") or name == "StructuredOutput":
            return {}  # the kernel sees the call itself
        if name not in self.tools:
            raise ToolError(f"You have no tool named {name}.")
        self._check_paths(name, args)
        self._calls[use] = None
        permit = await self._host.permit(name, self._in_our_terms(args))
        if not permit.allowed:
            raise ToolError(permit.reason)
        self._calls[use] = permit.call
        self._check_paths(name, args)  # again: an approval can take hours
        if name != "Bash":
            return {}
        # Claude Code's own shell would see the key, the network and every file of the user's.
        network = self._turn.native.get("Network") == "allow"
        argv = await asyncio.to_thread(self._shell.command_line, self.workspace, args["command"], network)
        return {"updatedInput": {**args, "command": shlex.join(argv), "run_in_background": False}}

    def _check_paths(self, name: str, args: dict[str, Any]) -> None:
        for key in ("file_path", "path"):
            if path := args.get(key):
                if path != path.strip() or path.startswith("~"):  # Claude Code would read these differently
                    raise ToolError(f"{path!r} is outside your workspace. Use a path inside it.")
                self.workspace.resolve(path)
        if name == "Glob":
            pattern = args.get("pattern", "")
            if ".." in pattern or pattern.startswith("~"):
                raise ToolError(f"{pattern} reaches outside your workspace.")
            self.workspace.resolve(re.split(r"[*?\[{]", pattern)[0])

    def _in_our_terms(self, args: dict[str, Any]) -> dict[str, Any]:
        ours = {"path" if key == "file_path" else key: value for key, value in args.items()}
        if isinstance(ours.get("path"), str):
            ours["path"] = ours["path"].removeprefix(f"{self.workspace.root}/")
        return ours
