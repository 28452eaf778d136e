"""Loading a configuration, and freezing it into a session's manifest."""

import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from attrs import NOTHING, Factory, evolve, fields, fields_dict, has

from conjure.interpreters.config import model, schema
from conjure.interpreters.config.conform import Document
from conjure.interpreters.config.detect import llms_from_keys
from conjure.interpreters.config.model import Config, Where
from conjure.interpreters.config.references import References, check_server
from conjure.interpreters.config.secrets import load_env, written_secrets
from conjure.interpreters.config.source import Node, read_file, read_mapping
from conjure.kernel.errors import ConfigError
from conjure.kernel.model_settings import MODEL_SETTINGS
from conjure.kernel.spec import AgentSpec, Limits

DEFAULT_NAMES = ("conjure.yaml", "conjure.yml")
WITHHELD = "[withheld]"

_PATH_KEYS = ("store_dir", "sandbox_dir", "cwd", "mcp_config")


def default_path(folder: Path = Path()) -> Path | None:
    return next((folder / name for name in DEFAULT_NAMES if (folder / name).exists()), None)


def load_config(
    source: str | os.PathLike[str] | Mapping[str, Any],
    env: Mapping[str, str] | None = None,
    toolkits: Iterable[str] = (),
) -> Config:
    """Reads and checks a file or mapping. `env` matters only without `llms`; `toolkits` come from code."""
    if isinstance(source, Mapping):
        path, doc = None, Document("config", read_mapping(source), schema.CONFIG)
    else:
        path = Path(source).expanduser()
        path = (default_path(path) or path / DEFAULT_NAMES[0]) if path.is_dir() else path
        if not path.exists():
            raise ConfigError(f"There is no file {path}. Check the name, or write one with: conjure init")
        doc = Document(str(path), read_file(path), schema.CONFIG)
        path = Path(os.path.abspath(path))
    folder = path.parent if path else Path.cwd()
    own = _servers(doc, "mcp_servers")
    doc.data["mcp_servers"] = _imported_servers(doc, folder) | own
    if is_detected := not doc.data.get("llms"):
        doc.data["llms"] = _to_json(llms_from_keys(load_env() if env is None else env))
    References(doc, toolkits).check()
    config = evolve(_build(doc.data, path, folder), lines=doc.lines)
    return evolve(config, written=freeze(evolve(config, llms={}) if is_detected else config))


def _in_file_shape(config: Config) -> dict[str, Any]:
    data: dict[str, Any] = _to_json(evolve(config, path=None, lines={}, written=None), skip=("folder",))
    runtime = data.setdefault("runtime", {})
    for section in ("models", "sandbox", "workflow"):  # so that adding one key replaces no other
        data.setdefault(section, {})
    runtime |= runtime.pop("limits", {})
    for llm in data.get("llms", {}).values():
        llm |= llm.pop("settings", {})
    if config.budget_lifted:
        data.pop("budget_lifted")
        section = data.setdefault("org" if config.org else "root" if config.root else "workflow", {})
        section.setdefault("budget", "none")
    return data


def freeze(config: Config) -> dict[str, Any]:
    """The config as JSON in the shape of the file, without secrets or this machine's folders."""
    secrets = sorted(written_secrets(config), key=len, reverse=True)

    def portable(where: Where, text: str) -> str:
        for secret in secrets:
            text = text.replace(secret, WITHHELD)
        if where[-1] in _PATH_KEYS and os.path.isabs(text):
            for base, name in ((config.folder, "."), (Path.home(), "~")):
                if Path(text).is_relative_to(base):
                    return str(name / Path(text).relative_to(base))
        return text

    return {"file": config.path.name if config.path else None, **map_text(_in_file_shape(config), portable)}


def thaw(frozen: Mapping[str, Any], folder: Path) -> Config:
    """The inverse of `freeze`. A secret that was typed into the file is read from the file again."""
    data = dict(frozen)
    name = data.pop("file", None)
    path = folder / name if name else None

    def restore(where: Where, text: str) -> str:
        if WITHHELD not in text or path is None:
            return text
        with suppress(ConfigError, LookupError):
            value: Any = _in_file_shape(load_config(path, {}))
            for key in where:
                value = value[key]
            return str(value)
        return text

    doc = Document("the session's config", read_mapping(map_text(data, restore)), schema.CONFIG)
    return _build(doc.data, path, folder)


def _servers(doc: Document, key: str) -> dict[str, Any]:
    servers = {name: server for name, server in doc.data.get(key, {}).items() if not server.get("disabled")}
    for name, server in servers.items():
        check_server(doc, (key, name), server)
    return servers


def _imported_servers(doc: Document, folder: Path) -> dict[str, Any]:
    if "mcp_config" not in doc.data:
        return {}
    path = folder / Path(doc.data["mcp_config"]).expanduser()
    if not path.is_file():
        raise doc.error(("mcp_config",), f"there is no file {path}.")
    node = read_file(path)
    keys = ("mcpServers", "servers")  # the second is what VS Code writes
    if isinstance(node.value, dict) and not node.value.keys() & set(keys):
        node = Node({keys[0]: node}, node.line)
    servers = schema.CONFIG["properties"]["mcp_servers"]
    shape = {"type": "object", "properties": dict.fromkeys(keys, servers), "additionalProperties": False}
    imported = Document(doc.data["mcp_config"], node, shape, skip_unknown=True)
    return _servers(imported, keys[1]) | _servers(imported, keys[0])


def _build(data: dict[str, Any], path: Path | None, folder: Path) -> Config:
    def make(cls: Any, values: Mapping[str, Any], **parts: Any) -> Any:
        given = {key: value for key, value in values.items() if (key, value) != ("budget", "none")}
        return cls(**{key: value for key, value in given.items() if key in fields_dict(cls)} | parts)

    def optional(cls: Any, values: Mapping[str, Any] | None) -> Any:
        return None if values is None else make(cls, values)

    runtime, org = data.get("runtime", {}), data.get("org")
    if org is not None:
        roles = tuple(make(model.RoleConfig, role) for role in org["agents"])
        validator = optional(model.ValidatorConfig, org.get("validator"))
        org = make(model.OrgConfig, org, agents=roles, validator=validator)
    return Config(
        path=path,
        folder=folder,
        llms={
            name: make(model.LlmConfig, llm, settings=_settings_in(llm))
            for name, llm in data.get("llms", {}).items()
        },
        models=make(model.ModelsPolicy, data.get("models", {})),
        runtime=make(model.RuntimeConfig, runtime, limits=make(Limits, runtime)),
        sandbox=make(model.SandboxConfig, data.get("sandbox", {})),
        mcp_config=data.get("mcp_config"),
        mcp_servers={
            name: make(model.McpServerConfig, mcp) for name, mcp in data.get("mcp_servers", {}).items()
        },
        python_tools=data.get("python_tools", {}),
        toolbase=optional(model.ToolbaseConfig, data.get("toolbase")),
        engines=data.get("engines", {}),
        workflow=make(model.WorkflowConfig, data.get("workflow", {})),
        root=optional(AgentSpec, data.get("root")),
        org=org,
        budget_lifted=any(data.get(key, {}).get("budget") == "none" for key in ("root", "org", "workflow")),
    )


def _settings_in(llm: Mapping[str, Any]) -> dict[str, Any]:
    return {name: llm[name] for name in MODEL_SETTINGS if name in llm and name != "max_tokens"}


def _to_json(value: Any, skip: tuple[str, ...] = ()) -> Any:
    """Leaves out the fields that hold their defaults."""
    if has(type(value)):
        pairs = ((key.name, getattr(value, key.name), key.default) for key in fields(type(value)))
        return {
            name: _to_json(item)
            for name, item, default in pairs
            if name not in skip and (default is NOTHING or item != _default(default))
        }
    if isinstance(value, Mapping):
        return {key: _to_json(item) for key, item in value.items()}
    return [_to_json(item) for item in value] if isinstance(value, list | tuple) else value


def _default(default: Any) -> Any:
    return default.factory() if type(default) is Factory else default


def map_text(value: Any, change: Callable[[Where, str], str], where: Where = ()) -> Any:
    if isinstance(value, Mapping):
        return {key: map_text(item, change, (*where, key)) for key, item in value.items()}
    if isinstance(value, list):
        return [map_text(item, change, (*where, n)) for n, item in enumerate(value)]
    return change(where, value) if isinstance(value, str) else value
