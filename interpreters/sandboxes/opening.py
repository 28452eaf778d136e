"""The sandbox for a script's language."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from conjure.effects.programs.workflow_requests import Script, ScriptError
from conjure.interpreters.sandboxes.sandbox import MAX_SCRIPT_CHARS, Bounds, Sandbox


@asynccontextmanager
async def open_sandbox(script: Script, bounds: Bounds | None = None) -> AsyncIterator[Sandbox]:
    from conjure.interpreters.sandboxes.javascript import JavaScriptSandbox
    from conjure.interpreters.sandboxes.python import PythonSandbox

    if len(script.source) > MAX_SCRIPT_CHARS:
        raise ScriptError(f"a script has at most {MAX_SCRIPT_CHARS:,} characters. Pass data in `args`.")
    kind = PythonSandbox if script.language == "python" else JavaScriptSandbox
    sandbox: Sandbox = kind(script, bounds or Bounds())
    try:
        yield sandbox
    finally:
        await sandbox.close()


async def check(script: Script) -> list[ScriptError]:
    try:
        async with open_sandbox(script) as sandbox:
            return await sandbox.check()
    except ScriptError as error:
        return [error]
