"""The models that a config's `llms:` offer, with their prices and context windows."""

from collections.abc import Mapping
from datetime import UTC, datetime
from decimal import Decimal
from functools import cache
from typing import Any

from attrs import evolve, frozen

from conjure.interpreters.config import presets
from conjure.interpreters.config.families import usual_cap
from conjure.interpreters.config.model import LlmConfig
from conjure.interpreters.models import abilities
from conjure.kernel.models import NANO, ModelInfo, Rates
from conjure.support.errors import ConfigError
from conjure.support.urls import is_loopback

FREE = (Rates(0, 0, 0, 0),)
PRICE_LISTS = {"bedrock": "aws", "vertex": "google"}
BROKER_MARKUP = 50  # percent; recorded bills from OpenRouter are up to 37% over the list
DISCOVERY_TIMEOUT_S = 5.0
MAX_DISCOVERED = 2000
MAX_SHOWN = 50  # Ollama is asked about each of its models in turn
WINDOW_FIELDS = ("context_length", "context_window", "max_model_len", "max_input_tokens")
Known = tuple[tuple[Rates, ...], int | None]


@frozen
class Listed:
    """What an endpoint says of one of its models, if anything."""

    window: int | None = None
    vision: bool | None = None
    pdf: bool | None = None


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
            models[f"{name}/{model}"] = _describe(name, llm, model, served.get(model, Listed()), env)
    for info in list(models.values()):
        if wanted := llms[info.llm].fallback:
            target = _fallback_id(info.llm, wanted, firsts, models)
            name, _, model = target.partition("/")
            if target not in models:
                models[target] = _describe(name, llms[name], model, Listed(), env)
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


def _describe(name: str, llm: LlmConfig, model: str, listed: Listed, env: Mapping[str, str]) -> ModelInfo:
    named = llm.model in (None, model)  # for the other models of an endpoint, its settings only fill gaps
    own_rates = _own_rates(llm.pricing) if llm.pricing else ()
    rates, window = own_rates if named else (), (llm.context_window if named else None) or listed.window
    note = llm.note if named else ""
    if llm.provider == "offline":
        rates, note = rates or FREE, note or "Not a model: a fixed stand-in for trying things out."
    elif llm.provider == "local":
        rates, window = rates or FREE, window or presets.LOCAL_WINDOW
    else:
        url = presets.base_url(llm, env)
        # The price list takes most of a second to load, and knows nothing of a server on this machine.
        own_server = is_loopback(url) and (rates or llm.provider in ("openai_compatible", "ollama"))
        if not (rates and window) and not own_server:
            known, known_window = known_rates(llm.provider, model, url)
            rates, window = rates or known or own_rates, window or known_window
    window = window or llm.context_window or (presets.OLLAMA_WINDOW if llm.provider == "ollama" else None)
    usual = usual_cap(llm.provider, model)
    cap = llm.max_tokens or min(usual, max(1, window // 4) if window else usual)
    info = ModelInfo(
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
    return _with_abilities(info, llm, listed, named)


def _with_abilities(info: ModelInfo, llm: LlmConfig, listed: Listed, named: bool) -> ModelInfo:
    # An entry's `false` covers every model of its endpoint, and its `true` only the one that it names.
    vision, pdf, search = (said if named or not said else None for said in (llm.vision, llm.pdf, llm.search))
    if llm.provider == "local" and (vision or pdf):
        raise ConfigError(
            f"llms.{info.llm}: provider local reads only text. Remove `vision` and `pdf`, "
            "or serve the model with Ollama or llama-server."
        )
    if search and llm.provider != "offline" and not abilities.has_search(llm.provider, info.model):
        raise ConfigError(
            f"llms.{info.llm}.search: {llm.provider} has no web search for {info.model} that a budget can "
            "bound. Remove it. There is one on anthropic, openai, azure, openrouter and, for Claude, vertex."
        )
    vision, pdf = listed.vision if vision is None else vision, listed.pdf if pdf is None else pdf
    info = evolve(info, sight=abilities.sight_of(llm.provider, info.model, vision, pdf))
    if not (search or abilities.searches_by_default(llm.provider, info.model)):
        return info
    fee = _nano((llm.pricing or {}).get("search", abilities.SEARCH_FEES.get(llm.provider, 0)))
    rates = tuple(evolve(tier, search=fee) for tier in info.rates)  # `extra_body` may search as well
    return evolve(info, rates=rates, search_tokens=0 if search is False else abilities.SEARCH_TOKENS)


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


def discover(name: str, llm: LlmConfig, env: Mapping[str, str]) -> dict[str, Listed]:
    """The models that an endpoint says it serves."""
    import httpx2

    if problem := presets.missing_key(name, llm, env):
        raise ConfigError(problem)
    url, key = presets.base_url(llm, env), presets.api_key(llm, env)
    path, headers = "/models", {"Authorization": f"Bearer {key}"} if key else {}
    if llm.provider == "anthropic":
        path, headers = "/v1/models?limit=1000", headers | {"Anthropic-Version": "2026-10-21"}
    headers |= presets.headers(llm, env)
    try:
        with httpx2.Client(
            headers=headers, timeout=DISCOVERY_TIMEOUT_S, trust_env=not is_loopback(url)
        ) as client:
            listing = client.get(url + path).raise_for_status().json()
            entries = (listing if isinstance(listing, list) else listing["data"])[:MAX_DISCOVERED]
            served = {str(one["id"]): _listed(one) for one in sorted(entries, key=lambda one: str(one["id"]))}
            if llm.provider == "ollama":
                for model in dict.fromkeys([*filter(None, [llm.model]), *served][:MAX_SHOWN]):
                    shown = client.post(f"{url.removesuffix('/v1')}/api/show", json={"model": model})
                    if shown.is_success:
                        served[model] = Listed(vision="vision" in (shown.json().get("capabilities") or ()))
            return served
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


def _listed(entry: Mapping[str, Any]) -> Listed:
    window = next((entry[f] for f in WINDOW_FIELDS if isinstance(entry.get(f), int)), None)
    match entry:
        case {"architecture": {"input_modalities": list(inputs)}}:  # OpenRouter's
            return Listed(window, "image" in inputs, "file" in inputs)
    return Listed(window)
