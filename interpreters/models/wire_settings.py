"""Model settings in each vendor's own fields, and the ones that a model is known not to take."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import orjson

from conjure.effects.turns.request import ModelRequest
from conjure.interpreters.config.families import claude, gpt, is_gemini
from conjure.interpreters.config.presets import wire_of
from conjure.kernel.models import ModelInfo
from conjure.support.model_settings import LEAST_THINKING, SETTINGS, merged, thinking_tokens

Fields = dict[str, Any]
DEARER = re.compile(
    r'"(service_tier)":"(?!default|auto|flex|standard)|"(speed)":"fast|"(ttl)":"1h|"(inference_geo)":"us'
)


def fields_for(request: ModelRequest) -> Fields:
    settings, model = request.settings, request.model
    if not settings:
        return {}
    wire = wire_of(model.provider, model.model)
    plain = {
        setting.fields[wire]: settings[name]
        for name, setting in SETTINGS.items()
        if name in settings and wire in setting.fields
    }
    reasoning = {"messages": _messages, "responses": _responses, "chat": _chat}[wire]
    own = plain | reasoning(request, settings.get("effort"), _thinking(settings))
    return merged(own, settings.get("extra_body", {}))


def _thinking(settings: Mapping[str, Any]) -> Any:
    """True, False, a budget, a mapping to send as it is, or None."""
    given = settings.get("thinking")
    return (
        {"adaptive": True, "disabled": False}.get(given, {"type": given}) if isinstance(given, str) else given
    )


def _messages(request: ModelRequest, effort: str | None, thinking: Any) -> Fields:
    fields: Fields = {"output_config": {"effort": effort}} if effort else {}
    family, version = claude(request.model.model) or ("", (9, 9))
    if thinking is True:
        thinking = {"type": "adaptive"} if version >= (4, 6) else max(request.max_tokens // 2, LEAST_THINKING)
    elif thinking is False:
        thinking = {"type": "between_tools" if family == "sonnet" and version >= (5, 5) else "disabled"}
    if isinstance(thinking, int):
        thinking = {"type": "enabled", "budget_tokens": thinking}
    return fields | ({"thinking": thinking} if thinking else {})


def _responses(request: ModelRequest, effort: str | None, thinking: Any) -> Fields:
    effort = effort or {True: "medium", False: "none"}.get(thinking if isinstance(thinking, bool) else None)  # type: ignore[arg-type]
    reasoning = ({"effort": effort} if effort else {}) | (thinking if isinstance(thinking, dict) else {})
    return {"reasoning": reasoning} if reasoning else {}


def _chat(request: ModelRequest, effort: str | None, thinking: Any) -> Fields:
    provider = request.model.provider
    if provider == "openrouter":
        key = "enabled" if isinstance(thinking, bool) else "max_tokens"
        reasoning = thinking if isinstance(thinking, dict) else {} if thinking is None else {key: thinking}
        reasoning = reasoning | ({"effort": effort} if effort else {})
        return {"reasoning": reasoning} if reasoning else {}
    fields: Fields = {"reasoning_effort": effort} if effort else {}
    if thinking is None:
        return fields
    if isinstance(thinking, dict):
        return fields | {"thinking": thinking}
    if not isinstance(thinking, bool):
        return fields | {"extra_body": {"google": {"thinking_config": {"thinking_budget": thinking}}}}
    if provider == "deepseek":
        return fields | {"thinking": {"type": "enabled" if thinking else "disabled"}}
    if provider in ("local", "openai_compatible"):  # llama.cpp, vLLM and SGLang
        return fields | {"chat_template_kwargs": {"enable_thinking": thinking}}
    return {"reasoning_effort": "medium" if thinking else "none"} | fields


def not_taken(model: ModelInfo, settings: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Each setting that this model would reject or ignore, with what to do instead."""
    if model.provider == "offline" or model.engine != "api" or not settings:
        return
    thinking, effort = _thinking(settings), settings.get("effort")
    sampling = [name for name in ("temperature", "top_p") if name in settings]
    wire = wire_of(model.provider, model.model)
    for name, setting in SETTINGS.items():
        if name in settings and setting.fields and wire not in setting.fields:
            yield name, "Its API has no such field. Remove it."
    has_budgets = wire == "messages" or model.provider == "openrouter" or is_gemini(model.model)
    if type(thinking) is int and not has_budgets:
        yield "thinking", "It takes no budget in tokens. Set effort, or thinking to true or false."
    elif thinking is not True and (budget := thinking_tokens(settings)) and wire == "messages":
        cap = settings.get("max_tokens", model.max_tokens)
        if budget >= (cap := min(cap, model.context_window // 4) if model.context_window else cap):
            yield "thinking", f"It must be below max_tokens, which is {cap:,}. Lower it, or raise that."
    if thinking is False and effort not in (None, "none") and wire != "messages":
        yield "thinking", f"It cannot be off while effort is {effort}. Set `effort: none`."
    if model.list_priced and (dear := DEARER.search(orjson.dumps(settings.get("extra_body")).decode())):
        field = dear[dear.lastindex or 1]
        yield (
            "extra_body",
            f"Its {field} raises the price. Give the prices that apply in llms.{model.llm}.pricing.",
        )
    if settings.get("thinking") == "between_tools" and wire != "messages":
        yield "thinking", "between_tools is Anthropic's. Set thinking to true or false."
    if (named := claude(model.model)) and (wire == "messages" or model.provider == "openrouter"):
        yield from _not_for_claude(*named, sampling, effort if wire == "messages" else None, thinking)
    elif version := gpt(model.model):
        is_off = effort == "none" or thinking is False or (not effort and (5, 1) <= version <= (5, 4))
        if version < (5, 0):
            yield from (
                (name, "It does not reason. Remove it.")
                for name in ("effort", "thinking")
                if settings.get(name)
            )
        elif not is_off:
            yield from ((name, "It takes that only with `effort: none`.") for name in sampling)


def _not_for_claude(
    family: str, version: tuple[int, int], sampling: list[str], effort: str | None, thinking: Any
) -> Iterator[tuple[str, str]]:
    kind = (
        thinking.get("type") if isinstance(thinking, dict) else "enabled" if type(thinking) is int else None
    )
    if version >= (4, 7):
        yield from ((name, "Remove it, and use effort to steer this model.") for name in sampling)
        if kind == "enabled":
            yield "thinking", "It takes no budget in tokens. Set effort."
    elif "temperature" in sampling and thinking:
        yield "temperature", "It takes that only with thinking off."
    elif type(thinking) is int and thinking < LEAST_THINKING:
        yield "thinking", f"The least budget is {LEAST_THINKING:,}."
    always = family in ("fable", "mythos") or (family == "opus" and version >= (5, 5))
    if always and (thinking is False or kind == "disabled"):
        yield "thinking", "It always thinks. Set `effort: low`."
    levels = ["low", "medium", "high", *(["xhigh"] * (version >= (4, 7))), *(["max"] * (version >= (4, 6)))]
    if effort and version < ((4, 5) if family == "opus" else (4, 6)):
        yield "effort", "Give thinking a budget in tokens instead."
    elif effort and effort not in levels:
        yield "effort", f"Its levels are {', '.join(levels)}."
