"""The checks that span keys: names that must exist, and the shape of an org chart.

Each also rewrites a name in the document to its canonical spelling.
"""

import unicodedata
from collections.abc import Iterable
from typing import Any

from conjure.effects.tools.catalog import BUILT_IN, BUILT_IN_TOOLS, TOOL_GROUPS
from conjure.interpreters.config.conform import Document
from conjure.interpreters.config.engines import OUTSIDE_ENGINES
from conjure.interpreters.config.model import OUTSIDE_ROOT_TOOLS, Where
from conjure.interpreters.config.spelling import quoted, spelt, suggest
from conjure.kernel.ids import toolkit_of
from conjure.kernel.rules.authority import spelt_key
from conjure.kernel.rules.inheritance import check_permission_keys
from conjure.kernel.spec import PERMISSIONS, AgentSpec, Settings
from conjure.kernel.state import State
from conjure.support.errors import RefusedError
from conjure.support.model_settings import MODEL_SETTINGS, settings_problem

_TOOLS = (*TOOL_GROUPS, *sorted(BUILT_IN_TOOLS))
_PROVIDER_KEYS = {"region": ("bedrock", "vertex"), "project": ("vertex",), "api_version": ("azure",)}


class References:
    def __init__(self, doc: Document, given_toolkits: Iterable[str] = ()) -> None:
        self.doc = doc
        self.data: dict[str, Any] = doc.data
        self.llms: dict[str, Any] = self.data.get("llms", {})
        toolbase = self.data.get("toolbase", {})
        self.toolkits = [
            *self.data.get("mcp_servers", ()),
            *self.data.get("python_tools", ()),
            *dict.fromkeys(map(toolkit_of, toolbase.get("authority", ()))),
        ]
        self.toolkits += [name for name in given_toolkits if name not in self.toolkits]

    def check(self) -> None:
        if "root" in self.data and "org" in self.data:
            raise self.doc.error(("org",), "a config has root or org, not both. Move one to another file.")
        if "://" in self.data.get("runtime", {}).get("store_dir", ""):
            advice = (
                "Give a database as --store, CONJURE_STORE or store=, since sessions record their config."
            )
            raise self.doc.error(("runtime", "store_dir"), f"this is for a folder. {advice}")
        for name, llm in self.llms.items():
            self.endpoint(("llms", name), llm)
        for name in self.toolkits:
            if self.toolkits.count(name) > 1:
                section = "python_tools" if name in self.data.get("python_tools", ()) else "mcp_servers"
                raise self.doc.error((section, name), "another toolkit has this name. Rename one.")
        for section in ("root", "workflow"):
            if section in self.data:
                self.agent((section,), self.data[section])
        if "org" in self.data:
            self.org(self.data["org"])

    def one_of(self, where: Where, word: str, options: Iterable[str], kind: str) -> str:
        if (name := spelt(word, options)) is None:
            raise self.doc.error(where, f"there is no {kind} {quoted(word)}. {suggest(word, options)}")
        return name

    def endpoint(self, where: Where, llm: dict[str, Any]) -> None:
        if llm["provider"] == "openai_compatible" and "base_url" not in llm:
            raise self.doc.error(where, "openai_compatible needs base_url, such as http://127.0.0.1:8000/v1.")
        if "fallback" in llm and llm["fallback"].partition("/")[0] not in self.llms:
            llm["fallback"] = self.one_of((*where, "fallback"), llm["fallback"], self.llms, "llm")
        self.settings(where, llm)
        for key, providers in _PROVIDER_KEYS.items():
            if key in llm and llm["provider"] not in providers:
                raise self.doc.error((*where, key), f"this is only for {' and '.join(providers)}. Remove it.")
        if llm.get("discover") and llm["provider"] in ("azure", "bedrock", "vertex"):
            raise self.doc.error(
                (*where, "discover"), f"{llm['provider']} lists no models. Name one in model."
            )
        if llm.get("max_tokens", 0) >= llm.get("context_window", float("inf")):
            raise self.doc.error((*where, "max_tokens"), "this leaves no room in context_window. Lower it.")

    def settings(self, where: Where, given: dict[str, Any]) -> None:
        for name, value in given.items():
            is_unchecked = name in MODEL_SETTINGS and isinstance(value, dict | list)
            if is_unchecked and (problem := settings_problem({name: value})):
                raise self.doc.error((*where, name), problem.replace(name, "it", 1))

    def agent(self, where: Where, spec: dict[str, Any]) -> None:
        self.models(where, spec)
        for key, read in (("tools", self.tool), ("toolkits", self.toolkit), ("grants", self.either)):
            if key in spec:
                spec[key] = tuple(read((*where, key, n), name) for n, name in enumerate(spec[key]))
        self.permissions(where, spec)
        self.json_schema((*where, "output_schema"), spec.get("output_schema"))
        engine = spec.get("engine", "auto")
        if engine == "auto" and "llm" not in spec:
            engine = spec.get("model", self.data.get("models", {}).get("default", "")).partition("/")[0]
        if where == ("root",) and engine in OUTSIDE_ENGINES:
            spec.setdefault("tools", OUTSIDE_ROOT_TOOLS)

    def models(self, where: Where, spec: dict[str, Any]) -> None:
        self.settings((*where, "settings"), spec.get("settings", {}))
        if spec.get("engine") == "orchestral":
            spec["engine"] = "api"
        if not self.llms:  # no key was found: that is reported when a model is needed
            return
        if "llm" in spec:
            spec["llm"] = self.one_of((*where, "llm"), spec["llm"], self.llms, "llm")
        for tier, name in spec.get("routing", {}).items():
            if name.partition("/")[0] not in (*self.llms, *OUTSIDE_ENGINES):
                spec["routing"][tier] = self.one_of((*where, "routing", tier), name, self.llms, "llm")

    def tool(self, where: Where, name: str) -> str:
        if name not in _TOOLS and toolkit_of(name) in self.toolkits:
            raise self.doc.error(where, f"{name!r} is a toolkit. List it under toolkits.")
        return self.one_of(where, name, _TOOLS, "tool")

    def toolkit(self, where: Where, selector: str) -> str:
        if "/" in selector and "__" in selector:
            raise self.doc.error(
                where, "write toolkit, toolkit/bundle or toolkit__tool, and do not mix them."
            )
        name = toolkit_of(selector)
        if not self.toolkits:
            advice = "Define it under mcp_servers, python_tools or toolbase."
            raise self.doc.error(where, f"there is no toolkit {quoted(name)}. {advice}")
        return self.one_of(where, name, self.toolkits, "toolkit") + selector[len(name) :]

    def either(self, where: Where, name: str) -> str:
        if name in self.toolkits or toolkit_of(name) != name:
            return self.toolkit(where, name)
        return self.one_of(where, name, (*_TOOLS, *self.toolkits), "tool or toolkit")

    def permissions(self, where: Where, spec: dict[str, Any]) -> None:
        by_group: dict[str, str] = {}
        singly: dict[str, str] = {}
        for written, level in spec.get("permissions", {}).items():
            here = (*where, "permissions", written)
            # A role's own toolkits may be integrations that are not set up yet.
            own = "role" in spec and toolkit_of(written) in spec.get("tools", ())
            tool, bracket, pattern = written.strip().partition("(")
            if bracket and "__" not in tool:
                tool = spelt(tool.strip(), BUILT_IN_TOOLS) or self.either(here, tool.strip())
                name = self.pattern(here, f"{tool}({pattern}")
            else:
                name = written if own else self.either(here, written.strip())
            if name in TOOL_GROUPS:
                by_group |= dict.fromkeys(TOOL_GROUPS[name], level)
            elif name in singly:
                raise self.doc.error(here, f"{name!r} is set twice. Keep one of {', '.join(PERMISSIONS)}.")
            else:
                singly[name] = level
        if "permissions" in spec:
            spec["permissions"] = by_group | singly

    def pattern(self, where: Where, key: str) -> str:
        d = State(settings=Settings(tools=BUILT_IN))
        try:
            check_permission_keys(d, AgentSpec("", permissions={key: "deny"}))
        except RefusedError as refusal:
            raise self.doc.error(where, str(refusal).removeprefix(key).lstrip(": ")) from None
        return spelt_key(d, key) or key

    def json_schema(self, where: Where, schema: Any) -> None:
        if schema is None:
            return
        from jsonschema import Draft202012Validator, SchemaError

        try:
            Draft202012Validator.check_schema(schema)
        except SchemaError as error:
            cause = f"{error.message[:200]}, at {error.json_path}"
            raise self.doc.error(where, f"this is not a JSON Schema: {cause}.") from None

    def org(self, org: dict[str, Any]) -> None:
        self.models(("org",), org)
        if "validator" in org:
            if len(org["validator"]) != 1:
                raise self.doc.error(("org", "validator"), "give exactly one of schema, command and judge.")
            self.json_schema(("org", "validator", "schema"), org["validator"].get("schema"))
        places: dict[str, Where] = {}
        for n, role in enumerate(org["agents"]):
            where = ("org", "agents", n)
            name = role["role"] = _role_name(role["role"])
            if twin := spelt(name, places):
                line = self.doc.lines[places[twin]]
                first = f", on line {line}" if line else ""
                raise self.doc.error(
                    (*where, "role"), f"there is already a role {twin!r}{first}. Rename one."
                )
            places[name] = where
            if "model" in role and "force_model" in role:
                raise self.doc.error((*where, "force_model"), "this means the same as model. Keep one.")
            self.models(where, role)
            if "tools" in role:
                role["tools"] = tuple(
                    spelt(tool, (*self.toolkits, *_TOOLS)) or tool for tool in role["tools"]
                )
            self.permissions(where, role)
        for role in org["agents"]:
            manager = _role_name(role.pop("reports_to", ""))
            if manager and (manager.lower() != "none" or spelt(manager, places)):
                role["reports_to"] = self.one_of(
                    (*places[role["role"]], "reports_to"), manager, places, "role"
                )
        self.chart({role["role"]: role.get("reports_to") for role in org["agents"]}, places)

    def chart(self, managers: dict[str, str | None], places: dict[str, Where]) -> None:
        for name in managers:
            chain = [name]
            while (above := managers[chain[-1]]) is not None:
                if above in chain:
                    cycle = " -> ".join([*chain[chain.index(above) :], above])
                    advice = "Remove reports_to from the top role."
                    raise self.doc.error(
                        (*places[above], "reports_to"), f"this makes a cycle: {cycle}. {advice}"
                    )
                chain.append(above)
        first, *others = (name for name, manager in managers.items() if manager is None)
        if others:
            advice = f"An org has one top role: add `reports_to: {first}`."
            raise self.doc.error(
                places[others[0]], f"{first!r} and {others[0]!r} both report to nobody. {advice}"
            )


def _role_name(written: str) -> str:
    return unicodedata.normalize("NFC", " ".join(written.split()))
