"""The official SDKs' clients, which know each vendor's addresses and ways to sign in."""

import re
import ssl
from collections.abc import Mapping
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from conjure.interpreters.config import presets
from conjure.interpreters.config.model import LlmConfig
from conjure.interpreters.system.http_bodies import cut_body
from conjure.interpreters.system.installation import missing_extra
from conjure.support.errors import ConfigError
from conjure.support.urls import is_loopback

MAX_ERROR_BYTES = 1024 * 1024
CONNECT_TIMEOUT_S = 5.0
AWS_KEYS = {
    "aws_access_key": "AWS_ACCESS_KEY_ID",
    "aws_secret_key": "AWS_SECRET_ACCESS_KEY",
    "aws_session_token": "AWS_SESSION_TOKEN",
}


def setup_problem(name: str, llm: LlmConfig, env: Mapping[str, str]) -> str | None:
    """What must be mended before a call can be made. It looks for no cloud credentials."""
    if problem := presets.missing_key(name, llm, env):
        return problem
    entry, has_key = f"llms.{name}", bool(presets.api_key(llm, env))
    if llm.provider == "azure" and not (llm.base_url or presets.base_url(llm, env)):
        return f"{entry} needs base_url, such as https://NAME.openai.azure.com, or AZURE_OPENAI_ENDPOINT."
    if llm.provider == "bedrock":
        if not (presets.region(llm, env) or env.get("AWS_PROFILE")):
            return f"{entry} needs region, such as us-east-1, or AWS_REGION."
        if not (has_key and _is_mantle(llm.model or "")) and not find_spec("botocore"):
            return str(missing_extra("bedrock", f"{entry} (provider: bedrock)"))
    if llm.provider == "vertex":
        if not presets.project(llm, env):
            return f"{entry} needs project, the id of a Google Cloud project, or GOOGLE_CLOUD_PROJECT."
        if not has_key and not (find_spec("google") and find_spec("google.auth")):
            return str(missing_extra("vertex", f"{entry} (provider: vertex)"))
    return None


def open_client(name: str, llm: LlmConfig, env: Mapping[str, str], model: str) -> Any:
    import httpx2

    if problem := setup_problem(name, llm, env):
        raise ConfigError(problem)
    url = presets.base_url(llm, env)
    if not re.match(r"https?://[^/]", url) and (url or llm.provider not in ("bedrock", "vertex")):
        raise ConfigError(f"llms.{name}.base_url must be an address such as http://127.0.0.1:8000/v1.")
    key, headers = presets.api_key(llm, env), presets.headers(llm, env)
    if not all(text.isascii() and text.isprintable() for text in (key, *headers, *headers.values())):
        raise ConfigError(
            f"The key or llms.{name}.headers holds a character that HTTP cannot carry. "
            f"Check {presets.key_variable(llm) or 'them'} for a line break or a curly quote."
        )
    options: dict[str, Any] = {"default_headers": headers, "max_retries": 0}
    options["timeout"] = httpx2.Timeout(None, connect=CONNECT_TIMEOUT_S)
    is_anthropic = presets.wire_of(llm.provider, model) == "messages"
    hooks = {"response": [_cut_error_body]}
    if url.startswith("http:") and is_loopback(url):
        # No proxy, and no certificates to load: this context trusts nobody.
        options["http_client"] = httpx2.AsyncClient(
            trust_env=False,
            verify=ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
            limits=httpx2.Limits(),
            event_hooks=hooks,
        )
    else:
        sdk = import_module("anthropic" if is_anthropic else "openai")
        options["http_client"] = sdk.DefaultAsyncHttpxClient(event_hooks=hooks)
    if is_anthropic:
        return _anthropic(llm, env, model, key, options | {"base_url": url or None})
    client = _openai(llm, env, url, key, options)
    if llm.provider != "openai":  # read from the environment, and no other vendor's business
        client.organization = client.project = None
    return client


async def _cut_error_body(response: Any) -> None:
    if not response.is_success:
        cut_body(response, MAX_ERROR_BYTES)


def _is_mantle(model: str) -> bool:
    """Bedrock has two endpoints. Inference profiles, ARNs and versioned ids are the other one's."""
    return model.startswith("anthropic.") and not re.search(r"-v\d+(:\d+)?$", model)


def _anthropic(llm: LlmConfig, env: Mapping[str, str], model: str, key: str, options: dict[str, Any]) -> Any:
    import anthropic

    if llm.provider == "vertex":
        region, project = presets.region(llm, env), presets.project(llm, env)
        return anthropic.AsyncAnthropicVertex(
            region=region, project_id=project, access_token=key or None, **options
        )
    if llm.provider != "bedrock":
        return anthropic.AsyncAnthropic(api_key=key or "none", **options)
    given = {"api_key": key} if key else {name: env.get(variable) for name, variable in AWS_KEYS.items()}
    if not any(given.values()):
        given = {"aws_profile": env.get("AWS_PROFILE")}
    options |= {**given, "aws_region": presets.region(llm, env) or None}
    if _is_mantle(model):
        return anthropic.AsyncAnthropicBedrockMantle(**options)

    async def unchanged(request: Any, call_next: Any) -> Any:
        return await call_next(request)

    # Given any middleware, the SDK turns AWS's binary stream into the events that we read.
    return anthropic.AsyncAnthropicBedrock(middleware=[unchanged], **options)


def _openai(llm: LlmConfig, env: Mapping[str, str], url: str, key: str, options: dict[str, Any]) -> Any:
    import openai

    if llm.provider == "azure":
        path = "/openai" if llm.api_version and llm.api_version[0].isdigit() else "/openai/v1"
        token = None if key else env.get(presets.AZURE_TOKEN)
        options |= {"azure_ad_token": token} if token else {"api_key": key or "none"}
        return openai.AsyncAzureOpenAI(base_url=url + path, api_version=llm.api_version or "v1", **options)
    if llm.provider != "vertex":
        return openai.AsyncOpenAI(base_url=url, api_key=key or "none", **options)
    from openai.providers import vertex

    region = presets.region(llm, env)
    url = url or f"https://{'' if region == 'global' else f'{region}-'}aiplatform.googleapis.com/v1"
    url += f"/projects/{presets.project(llm, env)}/locations/{region}/endpoints/openapi"
    return openai.AsyncOpenAI(
        provider=vertex(base_url=url, token_provider=(lambda: key) if key else None), **options
    )
