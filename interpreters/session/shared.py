"""What all the sessions of one service have in common. Nothing here holds a session's own data."""

import asyncio
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

from conjure.interpreters.config.masking import Secrets
from conjure.interpreters.config.model import Config
from conjure.interpreters.session.threads import GrowingPool
from conjure.kernel.spec import Settings

if TYPE_CHECKING:
    from conjure.interpreters.models.endpoints import Endpoints
    from conjure.interpreters.tools.mcp_client.toolkit import McpToolkit

SYNCS_AT_ONCE = 16


class _ServersSecrets(Secrets):
    """A shared server's new token must be masked in every session."""

    def __init__(self, names: Mapping[str, str]) -> None:
        super().__init__(names)
        self._names, self._sessions = names, WeakSet[Secrets]()
        self._latest: dict[str, str] = {}

    def add(self, names: Mapping[str, str]) -> None:
        super().add(names)
        self._latest = {
            value: name for value, name in {**self._latest, **names}.items() if value in self.masked
        }
        for secrets in list(self._sessions):
            secrets.add(names)

    def for_a_session(self) -> Secrets:
        """Its own, since what one session's model has guessed is still a secret from the others."""
        self._sessions.add(secrets := Secrets(self._names))
        secrets.add(self._latest)
        return secrets


class Shared:
    """It is made on the loop on which the sessions' work will run."""

    def __init__(
        self, service: str, config: Config | None, env: Mapping[str, str], secrets: Mapping[str, str]
    ) -> None:
        self.service, self.config, self.env = service, config, env
        self.secrets = _ServersSecrets(secrets)
        self.loop, self.threads = asyncio.get_running_loop(), GrowingPool()
        self.syncing = ThreadPoolExecutor(SYNCS_AT_ONCE, "conjure-sync")
        self.output_classes: dict[str, Any] = {}
        # Worked out once, from the config.
        self.settings: Settings | None = None
        self.recorded_config: dict[str, Any] = {}

    @cached_property
    def endpoints(self) -> "Endpoints":
        from conjure.interpreters.models.endpoints import Endpoints

        config = self.config or Config()
        return Endpoints(config.llms, self.env, config.folder)

    @cached_property
    def servers(self) -> dict[str, "McpToolkit"]:
        """Each starts on its first use."""
        from conjure.interpreters.tools.mcp_client.servers import Server
        from conjure.interpreters.tools.mcp_client.toolkit import McpToolkit

        config = self.config or Config()
        return {
            name: McpToolkit(name, Server(name, server, config, self.env, self.secrets))
            for name, server in config.mcp_servers.items()
        }

    async def aclose(self) -> None:
        parts = [*vars(self).get("servers", {}).values(), *filter(None, [vars(self).get("endpoints")])]
        await asyncio.gather(*(part.aclose() for part in parts), return_exceptions=True)
        self.threads.close()
        self.syncing.shutdown(wait=False)
