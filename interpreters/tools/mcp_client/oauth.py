"""Logging in to one server, on the SDK's OAuth client. Nothing here opens a browser.

Importing this module loads the SDK, which takes a second.
"""

import asyncio
import hashlib
import json
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any
from urllib.parse import urlsplit

import httpx2
from attrs import asdict
from mcp.client import oauth as sdk

from conjure.interpreters.config import logins
from conjure.interpreters.config.load import map_text
from conjure.interpreters.config.masking import Secrets
from conjure.interpreters.config.mcp_model import REDIRECT_URI, OAuthConfig
from conjure.interpreters.config.secrets import login_secrets
from conjure.interpreters.system.http_bodies import cut_body
from conjure.interpreters.system.text import MAX_FILE_BYTES, read_text
from conjure.interpreters.tools.mcp_client.servers import Server
from conjure.support.errors import ConfigError
from conjure.support.urls import LOOPBACK

_TOKEN_TYPE = "urn:ietf:params:oauth:token-type:"
_REASONS = {
    "insecure_server_url": "A login is sent only over https, or to this machine.",
    "resource_mismatch": "The server's login is for another address than its url, so it was not used.",
    "issuer_not_listed": (
        "The server does not name the authorisation server that your client belongs to. "
        "If it has really moved, run conjure logout, or set oauth.issuer."
    ),
    "pkce_not_advertised": "Its authorisation server does not offer PKCE, which MCP requires.",
}


class _Store:
    """The SDK's `OAuthStore`. Every token passes through it before use, so this is where they are masked."""

    def __init__(self, secrets: Secrets) -> None:
        self._secrets = secrets
        self._last: str | None = None

    async def get(self, key: object, /) -> str | None:
        return self._masked(await asyncio.to_thread(logins.read, str(key)))

    async def compare_and_set(
        self, key: object, expected: str | None, value: str | None, ttl: int | None, /
    ) -> bool:
        return await asyncio.to_thread(logins.swap, str(key), expected, self._masked(value), ttl)

    async def put(self, key: str, value: str | None) -> None:
        """If another process writes at the same moment, its value serves as well."""
        if (old := await self.get(key)) != value:
            await self.compare_and_set(key, old, value, None)

    def _masked(self, value: str | None) -> str | None:
        if value and value != self._last:
            self._secrets.add(login_secrets(logins.secrets_in(value)))
            self._last = value
        return value


class Steps(sdk.OAuthSteps):
    async def discover(self, ctx: sdk.StepContext, /) -> sdk.Discovery:
        """Servers of 2025-03-26 may misname their issuer, which is harmless if all is on their origin."""
        try:
            return await super().discover(ctx)
        except sdk.OAuthError as error:
            if error.reason != "issuer_mismatch":
                raise
            lenient = replace(ctx.settings, skip_issuer_metadata_validation=True)
            found = await super().discover(replace(ctx, settings=lenient))
            named = found.authorization_server
            urls = (ctx.server_url, named.issuer, named.token_endpoint, named.authorization_endpoint or "")
            if len({urlsplit(url)[:2] for url in urls}) > 1:
                raise
            return found


class Login:
    """All that is stored goes by the server's exact url, so no other address ever gets a token."""

    def __init__(self, server: Server, steps: Steps | None = None) -> None:
        self._server, self._store = server, _Store(server.secrets)
        self.config = server.config.oauth or OAuthConfig()
        self._signer = self._keys["private_key_file"] and self._read_signer()
        name = hashlib.sha256(server.url.encode()).hexdigest()
        self._issuer_key, self._challenge_key = f"issuer/{name}", f"challenge/{name}"
        self.auth = self._auth(self._settings, steps)

    @property
    def _keys(self) -> Any:
        """The config, with its variables as they are now."""
        return map_text(asdict(self.config), lambda where, text: self._server.fill(text))

    async def challenge(self) -> sdk.Challenge | None:
        """The last refusal, which names the scopes that the next login must ask for."""
        stored = await self._store.get(self._challenge_key)
        return sdk.Challenge(server_url=self._server.url, params=json.loads(stored)) if stored else None

    async def remember(self, challenge: sdk.Challenge | None) -> None:
        with suppress(OSError):  # the login that follows will say what is wrong with the folder
            await self._store.put(self._challenge_key, json.dumps(challenge.params) if challenge else None)

    async def issuer(self, *, discover: bool) -> str | None:
        """Of a client that was registered by hand. The first one named is kept: no other gets its secret."""
        known = self._keys["issuer"] or await self._store.get(self._issuer_key)
        if discover and not known:
            known = (await self._auth(None).discover()).authorization_server.issuer
            await self._store.put(self._issuer_key, known)
        return known

    async def log_out(self) -> tuple[bool, bool]:
        """Whether there were tokens, and whether the server revoked them too."""
        had = bool(await self._auth(None).get_tokens())
        if not self.config.needs_browser and await self.issuer(discover=False):
            had = bool(await self.auth.get_tokens()) or had
        revoked = had and await self.auth.delete_tokens()
        for key in (self._issuer_key, self._challenge_key):
            await self._store.put(key, None)
        return had, revoked

    async def withheld_scopes(self, challenge: sdk.Challenge | None) -> str | None:
        """Why another login would not help: the config leaves a scope out, or the user did."""
        if not (challenge and challenge.insufficient_scope):
            return None
        wanted, tokens = set(challenge.scopes), await self.auth.get_tokens()
        names = ", ".join(challenge.scopes) or "that it does not name"
        if self.config.scopes is not None and not wanted <= set(self._keys["scopes"]):
            return f"It needs the scopes {names}, and oauth.scopes does not allow them all."
        if tokens and wanted <= set(tokens.requested_scopes):
            return f"It needs the scopes {names}, which the last login did not get. conjure login asks again."
        return None

    def _auth(self, settings: sdk.ServerSettingsLookup | None, steps: Steps | None = None) -> sdk.UserAuth:
        try:
            app = sdk.OAuthApp(
                "conjure",
                store=self._store,
                client_metadata_url=self._keys["client_metadata_url"],
                server_settings=settings,
                steps=steps or Steps(),
            )
        except ValueError as error:
            raise ConfigError(f"oauth.{error}.") from None
        return app.auth(self._server.url, user_id="local")

    async def _settings(self, context: sdk.AuthContext) -> sdk.ServerSettings:
        keys, client, grant = self._keys, None, self._grant()
        if keys["client_id"] and (issuer := await self.issuer(discover=grant is not None)):
            client = sdk.RegisteredClient(
                issuer=issuer,
                client_id=keys["client_id"],
                client_secret=keys["client_secret"] or None,
                assertion_provider=self._signer or None,
            )
        is_registered = keys["client_id"] or keys["client_metadata_url"]
        redirect_uri = keys["redirect_uri"] or (REDIRECT_URI if is_registered else None)
        try:
            return sdk.ServerSettings(
                client=client,
                issuer=keys["issuer"],
                grant=grant,
                scopes=keys["scopes"] or () if grant else keys["scopes"],
                redirect_uri=redirect_uri,
                allow_fixed_redirect_uri=bool(redirect_uri),
            )
        except ValueError as error:
            raise sdk.OAuthError(f"Its oauth settings are wrong: {error}") from None

    def _grant(self) -> sdk.Grant | None:
        if self.config.identity_provider:
            return sdk.jwt_bearer(lambda asked: _exchange(self._keys["identity_provider"], asked))
        return sdk.client_credentials if self.config.client_credentials else None

    def _read_signer(self) -> Callable[[str], Awaitable[str]]:
        from cryptography.hazmat.primitives.asymmetric import ec, rsa
        from cryptography.hazmat.primitives.serialization import load_pem_private_key
        from mcp.client.auth.extensions.client_credentials import SignedJWTParameters

        pem = read_text(path := self._server.path(self.config.private_key_file or ""))
        try:
            key = load_pem_private_key(pem.encode(), None)
        except (ValueError, TypeError):
            raise ConfigError(f"{path} is not a private key in PEM form without a password.") from None
        algorithm = "RS256" if isinstance(key, rsa.RSAPrivateKey) else "EdDSA"
        if isinstance(key, ec.EllipticCurvePrivateKey):
            algorithm = f"ES{min(key.key_size, 512)}"
        client = self._keys["client_id"]
        signing = SignedJWTParameters(
            issuer=client, subject=client, signing_key=pem, signing_algorithm=algorithm
        )
        return signing.create_assertion_provider()


async def _exchange(provider: Mapping[str, str], asked: sdk.GrantContext) -> str:
    """Trades the user's ID token for a grant to this one server (RFC 8693)."""
    url = httpx2.URL(provider["token_url"])
    if url.scheme != "https" and url.host not in LOOPBACK:
        raise sdk.OAuthError(reason="insecure_server_url")
    form = {
        "grant_type": "urn:ietf:params:oauth:grant-type:token-exchange",
        "requested_token_type": f"{_TOKEN_TYPE}id-jag",
        "subject_token_type": f"{_TOKEN_TYPE}id_token",
        "subject_token": provider["id_token"],
        "client_id": provider["client_id"],
        "client_secret": provider["client_secret"],
        "audience": asked.issuer,
        "resource": asked.resource,
        "scope": " ".join(asked.scopes),
    }
    try:
        async with (
            httpx2.AsyncClient(timeout=30) as client,
            client.stream("POST", url, data={key: value for key, value in form.items() if value}) as reply,
        ):
            cut_body(reply, MAX_FILE_BYTES)
            body = await reply.aread()
    except httpx2.HTTPError:
        raise sdk.OAuthUnavailableError("The identity provider cannot be reached") from None
    if not reply.is_success:
        kind = sdk.OAuthUnavailableError if reply.is_server_error else sdk.OAuthError
        raise kind(f"The identity provider answered HTTP {reply.status_code} to the id_token")
    return str(json.loads(body)["access_token"])


def in_our_words(error: sdk.OAuthError) -> str:
    """The SDK's own messages advise on its Python arguments."""
    if isinstance(error, sdk.PreRegistrationRequiredError):
        return (
            f"{error.issuer} does not let conjure register itself. Register a client there, with the "
            f"redirect address {REDIRECT_URI}, and give the server oauth.client_id and oauth.client_secret. "
            "If it takes a token instead, give that as an Authorization header."
        )
    if isinstance(error.__cause__, OSError) and error.reason == "store_failed":
        return f"{logins.logins_file()} cannot be written: {error.__cause__.strerror}."
    return _REASONS.get(error.reason, f"{error}.")
