"""The Managed Agents endpoints as we use them: plain dicts, and no request that could take effect twice."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any

import anthropic
import httpx2

from conjure.interpreters.engines.managed import ManagedOptions

Event = dict[str, Any]
STORED_NAME = "conjure"
BROKEN = (anthropic.APIConnectionError, httpx2.TransportError)


def is_passing(error: Exception) -> bool:
    status = getattr(error, "status_code", 0)  # 200 is an error frame within a stream
    return isinstance(error, BROKEN) or status in (200, 408, 429) or status >= 500


async def back_off(attempt: int) -> None:
    await asyncio.sleep(min(0.1 * 4**attempt, 30))


class ManagedApi:
    def __init__(self, key: str, url: str | None, options: ManagedOptions) -> None:
        self.max_retries = options.max_retries
        self._client = anthropic.AsyncAnthropic(api_key=key, base_url=url, max_retries=self.max_retries)
        self._safe: Any = self._client.beta  # for requests that may be repeated
        self._once: Any = self._client.with_options(max_retries=0).beta  # a POST has no idempotency key
        self._open_environment = options.environment_id
        self._stored: dict[str, str] = {}
        self._storing = asyncio.Lock()

    async def create_session(self, agent: Event, network: bool, **fields: Any) -> str:
        """Stored agents cannot be deleted, so one serves every role, through overrides."""
        stored = await self._find_or_create("agents", STORED_NAME, model=agent["model"])
        environment = self._open_environment if network else None
        if environment is None:
            kind = "unrestricted" if network else "limited"
            config = {"type": "cloud", "networking": {"type": kind}}
            environment = await self._find_or_create("environments", f"{STORED_NAME}-{kind}", config=config)
        overrides = {"type": "agent_with_overrides", "id": stored, "mcp_servers": [], "skills": [], **agent}
        attempt = 0
        while True:
            try:
                return str(
                    (
                        await self._once.sessions.create(
                            agent=overrides, environment_id=environment, **fields
                        )
                    ).id
                )
            except anthropic.APIStatusError as error:
                if error.status_code not in (429, 529) or attempt >= self.max_retries:
                    raise  # after any other error the session may exist
            await back_off(attempt)
            attempt += 1

    async def _find_or_create(self, kind: str, name: str, **fields: Any) -> str:
        async with self._storing:
            if name not in self._stored:
                mark = {"made_by": STORED_NAME}
                async for found in getattr(self._safe, kind).list(limit=100):
                    if found.name == name and found.metadata == mark:
                        break
                else:
                    found = await getattr(self._once, kind).create(name=name, metadata=mark, **fields)
                self._stored[name] = found.id
            return self._stored[name]

    async def retrieve(self, session: str) -> Event:
        return _plain(await self._safe.sessions.retrieve(session))

    async def update(self, session: str, **fields: Any) -> None:
        await self._safe.sessions.update(session, **fields)

    async def archive(self, session: str) -> None:
        await self._safe.sessions.archive(session)

    async def history(self, session: str, back_to: Callable[[Event], bool]) -> list[Event]:
        """The events from the newest one that `back_to` accepts, oldest first."""
        events = []
        async for event in self._safe.sessions.events.list(session, order="desc", limit=100):
            events.append(_plain(event))
            if back_to(events[-1]):
                break
        return events[::-1]

    async def send(self, session: str, event: Event) -> None:
        await self._once.sessions.events.send(session, events=[event])

    @asynccontextmanager
    async def stream(self, session: str) -> AsyncIterator[AsyncIterator[Event]]:
        async with await self._once.sessions.events.stream(session, event_deltas=["agent.message"]) as stream:
            yield (_plain(event) async for event in stream)

    async def aclose(self) -> None:
        await self._client.close()


def _plain(model: Any) -> Event:
    return dict(model.to_dict(mode="json", warnings=False))
