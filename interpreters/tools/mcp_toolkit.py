"""An MCP server as a toolkit. It starts on first use, and again after it dies or hangs."""

import asyncio
import importlib
import json
import logging
from collections.abc import Callable, Mapping
from contextlib import AbstractAsyncContextManager, suppress
from typing import Any

from conjure.interpreters.tools.base import Listing, ToolError, ToolOutput, explain, own_name
from conjure.interpreters.tools.mcp_transports import Link
from conjure.interpreters.tools.schemas import adapt, aliases
from conjure.kernel.models import ToolSchema

CALL_TIMEOUT_S = 120.0
START_TIMEOUT_S = 120.0  # `npx` and `uvx` may have to download the server
STOP_TIMEOUT_S = 15.0
MAX_PAGES = 100
MAX_TOOLS = 5000
MAX_LISTING_CHARS = 4 * 1024 * 1024
MAX_DESCRIPTION_CHARS = 4000
BUNDLES_KEY = "conjure/bundles"

Connect = Callable[[Link], AbstractAsyncContextManager[Any]]

# We report every failure as a result. Without a handler, the SDK would print its traceback too.
for _logger in ("mcp", "client"):
    logging.getLogger(_logger).addHandler(logging.NullHandler())


class _Connection:
    """One life of a server. A task of its own holds the client, which must be left where it was entered."""

    def __init__(self, toolkit: str, connect: Connect) -> None:
        self.link = Link(asyncio.Event())
        self.ready = asyncio.Event()
        self.client: Any = None
        self.listing = Listing()
        self.names: dict[str, str] = {}
        self.failure = ""
        self.task = asyncio.create_task(self._hold(toolkit, connect))

    async def _hold(self, toolkit: str, connect: Connect) -> None:
        try:
            mcp = await asyncio.to_thread(importlib.import_module, "mcp")  # a second, so not on the loop
            async with (
                asyncio.timeout(START_TIMEOUT_S) as deadline,
                mcp.Client(
                    connect(self.link), middleware=[_SchemaAdapter()], validate_tool_results=False
                ) as client,
            ):
                await self._list(toolkit, client)
                deadline.reschedule(None)
                self.client = client
                self.ready.set()
                await self.link.ended.wait()
        except TimeoutError:
            self.failure = f"no answer in {START_TIMEOUT_S:g} s"
        except Exception as error:
            self.failure = explain(error)
        finally:
            self.link.ended.set()
            self.ready.set()

    async def _list(self, toolkit: str, client: Any) -> None:
        found: dict[str, Any] = {}
        cursor = None
        for _ in range(MAX_PAGES):
            page = await client.list_tools(cursor=cursor)
            found |= {item.name: item for item in page.tools}
            if not (cursor := page.next_cursor):
                break
        else:
            raise ToolError(f"its list of tools did not end in {MAX_PAGES} pages. Have it offer fewer.")
        self.names = aliases(toolkit, found)
        tools = (_schema(toolkit, alias, found[name]) for alias, name in self.names.items())
        self.listing = Listing(tuple(tools), client.server_info.version if client.server_info else "")

    async def close(self) -> None:
        if not self.ready.is_set():
            self.task.cancel()
        self.link.ended.set()
        self.ready.set()
        if not (await asyncio.wait([self.task], timeout=STOP_TIMEOUT_S))[0]:
            self.task.cancel()
            await asyncio.wait([self.task], timeout=STOP_TIMEOUT_S)

    def why(self) -> str:
        # That the connection closed is no news beside the server's own last words.
        failure = "" if self.link.detail and "Connection closed" in self.failure else self.failure
        return "\n".join(filter(None, (failure, self.link.detail))) or "it was stopped"


class McpToolkit:
    def __init__(self, name: str, connect: Connect, timeout_s: float | None = None) -> None:
        self._name, self._connect = name, connect
        self._timeout_s = timeout_s or CALL_TIMEOUT_S
        self._connections: list[_Connection] = []  # the last is current; any others are ending

    async def _connected(self) -> _Connection:
        if not self._connections or self._connections[-1].link.ended.is_set():
            self._connections = [old for old in self._connections if not old.task.done()]
            self._connections.append(_Connection(self._name, self._connect))
        connection = self._connections[-1]
        await connection.ready.wait()
        if connection.client is None:
            raise ToolError(f"The server of the toolkit {self._name} did not start: {connection.why()}")
        return connection

    async def listing(self) -> Listing:
        return (await self._connected()).listing

    async def call(self, name: str, args: Mapping[str, Any]) -> ToolOutput:
        connection = await self._connected()
        from mcp.shared.exceptions import SessionNotFoundError

        # A restarted HTTP server refuses the old session before it runs anything, so this retry is safe.
        with suppress(SessionNotFoundError):
            return await self._call(connection, name, args)
        await connection.close()
        return await self._call(await self._connected(), name, args)

    async def _call(self, connection: _Connection, name: str, args: Mapping[str, Any]) -> ToolOutput:
        from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError

        if name not in connection.names:
            raise ToolError(f"The toolkit {self._name} no longer has {name}.")
        try:
            async with asyncio.timeout(self._timeout_s):
                return _output(await connection.client.call_tool(connection.names[name], dict(args)))
        except TimeoutError:
            what = f"gave no answer in {self._timeout_s:g} s"
        except SessionNotFoundError:
            raise
        except Exception as error:
            if isinstance(error, ConnectionClosedError) or connection.link.ended.is_set():
                what = "stopped during the call"
            elif connection.link.refused:  # some servers answer a lost session with a bare 400
                what = f"refused the call ({error})"
            else:
                raise ToolError(str(error) if isinstance(error, MCPError) else explain(error)) from None
        await connection.close()
        raise ToolError(
            f"The server of the toolkit {self._name} {what}. The call may have taken effect. "
            f"The next call starts afresh.\n{connection.link.detail}".strip()
        )

    async def aclose(self) -> None:
        await asyncio.gather(*(connection.close() for connection in self._connections))


class _SchemaAdapter:
    """Comes before the SDK's own check, which refuses the whole list over one odd schema."""

    def __init__(self) -> None:
        self.tools = self.chars = 0  # listed so far

    async def __call__(self, message: Any, call_next: Any) -> Any:
        result = await call_next(message)
        if message.method != "tools/list":
            return result
        self.tools += len(result["tools"])
        self.chars += len(json.dumps(result["tools"]))
        if self.tools > MAX_TOOLS or self.chars > MAX_LISTING_CHARS:
            raise ToolError(f"it lists over {MAX_TOOLS:,} tools, or over 4 MB of them. Have it offer fewer.")
        # One at a time, so that the deadline stops the work.
        return {**result, "tools": [await asyncio.to_thread(_adapted, item) for item in result["tools"]]}


def _adapted(item: dict[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in item.items() if key != "outputSchema"}
    return {**kept, "inputSchema": adapt(item.get("inputSchema"))}


def _schema(toolkit: str, alias: str, declared: Any) -> ToolSchema:
    hints, bundles = declared.annotations, (declared.meta or {}).get(BUNDLES_KEY)
    return ToolSchema(
        alias,
        (declared.description or declared.title or "")[:MAX_DESCRIPTION_CHARS],
        declared.input_schema,
        idempotent=bool(hints and (hints.read_only_hint or hints.idempotent_hint)),
        bundles=tuple(map(str, bundles)) if isinstance(bundles, list) else (),
        effect="reads" if hints and hints.read_only_hint else "changes",
        own_name=own_name(toolkit, declared.name, alias),
    )


def _output(result: Any) -> ToolOutput:
    parts = [_block_text(block) for block in result.content]
    if result.structured_content is not None and not any(block.type == "text" for block in result.content):
        parts.append(json.dumps(result.structured_content, ensure_ascii=False))
    return ToolOutput("\n".join(parts) or "[No output.]", bool(result.is_error))


def _block_text(block: Any) -> str:
    body = getattr(block, "resource", block)
    if isinstance(text := getattr(body, "text", None), str):
        return text
    if block.type == "resource_link":
        return f"[Link: {block.uri}]"
    return f"[{getattr(body, 'mime_type', None) or block.type} content is not shown.]"
