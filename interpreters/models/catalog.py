"""The models that a config's `llms:` offer, with their prices and context windows."""

from collections.abc import Mapping
from datetime import UTC, datetime
from decimal import Decimal
from functools import cache
from typing import Any

from attrs import evolve

from conjure.interpreters.config import presets
from conjure.interpreters.config.families import usual_cap
from conjure.interpreters.config.model import LlmConfig
from conjure.kernel.models import NANO, ModelInfo, Rates
from conjure.support.errors import ConfigError

FREE = (Rates(0, 0, 0, 0),)
PRICE_LISTS = {"bedrock": "aws", "vertex": "google"}
BROKER_MARKUP = 50  # percent; recorded bills from OpenRouter are up to 37% over the list
DISCOVERY_TIMEOUT_S = 5.0
MAX_DISCOVERED = 2000
WINDOW_FIELDS = ("context_length", "context_window", "max_model_len", "max_input_tokens")
Known = tuple[tuple[Rates, ...], int | None]


def api_models(llms: Mapping[str, LlmConfig], env: Mapping[str, str]) -> tuple[ModelInfo, ...]:
    """The entry named `default` comes first. Only `discover: true` uses the network."""
    models: dict[str, ModelInfo] = {}
    firsts: dict[str, str] = {}
    for name in sorted(llms, key=lambda name: name != "default"):
        llm = llms[name]
        served = discover(name, llm, env) if llm.discover and llm.provider not in ("local", "offline") else {}
        default = presets.PRESETS[llm.provider].default_model
        first = llm.model or (default if not served or default in served else next(iter(served)))
        if first is None:
            other = "" if llm.provider in ("azure", *presets.CLOUDS) else ", or `discover: true`"
            raise ConfigError(f"llms.{name} names no model. Set llms.{name}.model{other}.")
        firsts[name] = f"{name}/{first}"
        for model in (first, *served):
            models[f"{name}/{model}"] = _describe(name, llm, model, served.get(model), env)
    for info in list(models.values()):
        if wanted := llms[info.llm].fallback:
            target = _fallback_id(info.llm, wanted, firsts, models)
            name, _, model = target.partition("/")
            if target not in models:
                models[target] = _describe(name, llms[name], model, None, env)
            models[info.id] = evolve(info, fallback=None if target == info.id else target)
    return tuple(models.values())


def _fallback_id(name: str, wanted: str, firsts: Mapping[str, str], models: Mapping[str, ModelInfo]) -> str:
    if wanted in firsts:
        return firsts[wanted]
    if wanted.partition("/")[0] in firsts:
        return wanted
    for info in models.values():
        if info.model == wanted:
            return info.id
    raise ConfigError(
        f"llms.{name}.fallback is '{wanted}'. "
        f"Write a name under llms ({', '.join(firsts)}) or an id such as {name}/MODEL."
    )


def _describe(name: str, llm: LlmConfig, model: str, window: int | None, env: Mapping[str, str]) -> ModelInfo:
    named = llm.model in (None, model)  # for the other models of an endpoint, its settings only fill gaps
    own_rates = _own_rates(llm.pricing) if llm.pricing else ()
    rates, window = own_rates if named else (), (llm.context_window if named else None) or window
    note = llm.note if named else ""
    if llm.provider == "offline":
        rates, note = rates or FREE, note or "Not a model: a fixed stand-in for trying things out."
    elif llm.provider == "local":
        rates, window = rates or FREE, window or presets.LOCAL_WINDOW
    else:
        url = presets.base_url(llm, env)
        # The price list takes most of a second to load, and knows nothing of a server on this machine.
        own_server = presets.is_loopback(url) and (rates or llm.provider in ("openai_compatible", "ollama"))
        if not (rates and window) and not own_server:
            known, known_window = known_rates(llm.provider, model, url)
            rates, window = rates or known or own_rates, window or known_window
    window = window or llm.context_window or (presets.OLLAMA_WINDOW if llm.provider == "ollama" else None)
    usual = usual_cap(llm.provider, model)
    cap = llm.max_tokens or min(usual, max(1, window // 4) if window else usual)
    return ModelInfo(
        f"{name}/{model}",
        name,
        model,
        llm.provider,
        rates=rates or own_rates,
        context_window=window,
        max_tokens=cap,
        max_retries=llm.max_retries,
        note=note,
        settings=llm.settings,
        list_priced=bool(rates) and rates not in (own_rates, FREE),
        markup=BROKER_MARKUP if llm.provider == "openrouter" else 0,
    )


def _nano(usd: float | Decimal) -> int:
    return round(Decimal(str(usd)) * NANO)


def _own_rates(pricing: Mapping[str, float]) -> tuple[Rates, ...]:
    plain = pricing.get("input", 0)
    usd = (
        plain,
        pricing.get("output", 0),
        pricing.get("cached_input", plain),
        pricing.get("cache_write", plain),
    )
    return (Rates(*map(_nano, usd)),)


@cache
def known_rates(provider: str, model: str, url: str | None = None) -> Known:
    """From the list bundled with genai-prices. No rates means unpriced. `url` can reveal the vendor."""
    from genai_prices.data_snapshot import get_snapshot

    by_url = provider == "openai_compatible"
    if provider == "ollama" or (by_url and not url):
        return (), None
    try:
        _, found = get_snapshot().find_provider_model(
            model, None, None if by_url else PRICE_LISTS.get(provider, provider), url if by_url else None
        )
    except LookupError:
        return (), None
    # Some vendors charge by the hour of the day. A budget is a ceiling, so take the dearest.
    today = datetime.now(UTC)
    by_hour = [_tiers(found.get_prices(today.replace(hour=hour, minute=45))) for hour in range(24)]
    return max(by_hour, key=lambda tiers: [(tier.input, tier.output) for tier in tiers]), found.context_window


def _tiers(price: Any) -> tuple[Rates, ...]:
    if price.input_mtok is None or price.output_mtok is None:
        return ()
    cached = [
        price.input_mtok if one is None else one for one in (price.cache_read_mtok, price.cache_write_mtok)
    ]
    kinds = [price.input_mtok, price.output_mtok, *cached]

    def at(kind: Any, start: int) -> int:
        reached = [tier.price for tier in getattr(kind, "tiers", ()) if tier.start <= start]
        return _nano(reached[-1] if reached else getattr(kind, "base", kind))

    starts = sorted({0, *(tier.start for kind in kinds for tier in getattr(kind, "tiers", ()))})
    return tuple(Rates(*[*(at(kind, start) for kind in kinds), start]) for start in starts)


def discover(name: str, llm: LlmConfig, env: Mapping[str, str]) -> dict[str, int | None]:
    """The models that an endpoint says it serves, each with its window if it gives one."""
    import httpx2

    if problem := presets.missing_key(name, llm, env):
        raise ConfigError(problem)
    url, key = presets.base_url(llm, env), presets.api_key(llm, env)
    path, headers = "/models", {"Authorization": f"Bearer {key}"} if key else {}
    if llm.provider == "anthropic":
        path, headers = "/v1/models?limit=1000", headers | {"Anthropic-Version": "2026-10-21"}
    headers |= presets.headers(llm, env)
    try:
        reply = httpx2.get(
            url + path, headers=headers, timeout=DISCOVERY_TIMEOUT_S, trust_env=not presets.is_loopback(url)
        )
        listing = reply.raise_for_status().json()
        entries = (listing if isinstance(listing, list) else listing["data"])[:MAX_DISCOVERED]
        return {
            str(entry["id"]): next((entry[f] for f in WINDOW_FIELDS if isinstance(entry.get(f), int)), None)
            for entry in sorted(entries, key=lambda entry: str(entry["id"]))
        }
    except httpx2.HTTPStatusError as error:
        status = error.response.status_code
        cause, setting = f"it answered {status}", "api_key_env" if status in (401, 403) else "base_url"
    except (httpx2.HTTPError, httpx2.InvalidURL):
        cause, setting = "it cannot be reached", "base_url"
    except (ValueError, LookupError, TypeError, AttributeError):
        cause, setting = "its answer is not a list of models", "base_url"
    raise ConfigError(
        f"Cannot list the models of llms.{name}: {cause}. "
        f"Check llms.{name}.{setting}, or set llms.{name}.discover to false."
    )
