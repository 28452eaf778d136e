"""Where secrets come from, and which values must never be shown or logged."""

import io
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from conjure.interpreters.config import logins
from conjure.interpreters.config.env_names import EXAMPLES
from conjure.interpreters.config.mcp_model import McpServerConfig
from conjure.interpreters.config.model import Config, problem
from conjure.interpreters.config.user_files import user_folder, write_private
from conjure.interpreters.store import locations
from conjure.interpreters.system.text import read_text
from conjure.support.errors import ConfigError

MIN_SECRET_CHARS = 8  # masking anything shorter would eat ordinary words

_VARIABLE = re.compile(r"\$\{(?:env:)?([A-Za-z_]\w*)(?::-([^}]*))?\}")
_NOT_THE_SECRET = "file|path|dir|sock|ur[li]|env|id|name|type|mode|domain|host|issuer|endpoint|backend|user"
_SECRET_NAME = re.compile(
    r"(?i)(^|[_-])(\w*(apikey|secret|password|passphrase|token)|key|passwd|pass|(?<=_)pwd|pat|credential|auth"
    rf"|authorization|cookie)s?\d*($|[_-](?!({_NOT_THE_SECRET})$))"
)
# Under any other name, such as SORT_KEY or COOKIE_NAMES, a value made of words and numbers is a setting.
_SURE_NAME = re.compile(
    r"(?i)(secret|password|passphrase|passwd|pwd|pass|pat|token|credentials?|authorization"
    r"|(api|secret|private|access|auth|master|signing|encryption|licen[cs]e)[_-]?keys?)[_-]?\d*$"
)
# Random letters seldom keep to one case and to few consonants in a row.
_WORD = r"(?!(?i:[a-z]*[^\W\daeiouy_]{5}))(?:[A-Z]?[a-z]{1,14}|[A-Z]{1,14})"
_PART = rf"(?>https?|{_WORD}(?:[A-Z][a-z]{{2,14}}|Id){{,4}}\d{{,2}}|\d{{1,5}})"
_SETTING = re.compile(
    rf"(?!sk-|(?i:.*secret))(?:{_PART}(?:[-_ ]{_PART}){{,2}}|\d{{1,10}}"
    rf"|(?=.*[.,:/])\W?{_PART}(?:[-_.,:/@ ]{{1,3}}{_PART}){{,20}}\W?)"
)
_IN_URL = re.compile(
    r"(?i)://(?:[^/\s:@]*:([^/\s]+)|(\w{20,}))@|[?&][\w-]*(?:key|token|secret|password)=([^&\s]+)"
)
MIN_LINE_CHARS = 20  # of a secret that has several lines


def user_env_file() -> Path:
    return user_folder() / ".env"


def read_env_file(path: Path) -> dict[str, str]:
    """A file's variables. `$` is kept as written, since keys and passwords may hold one."""
    return {line.key: line.value.strip() for line in _lines(path, "replace") if line.key and line.value}


def usable_variables(path: Path) -> dict[str, str]:
    """A stray byte does no harm in a comment, but would give a wrong value."""
    variables = read_env_file(path)
    if name := next((name for name, value in variables.items() if "\ufffd" in value), None):
        raise problem(str(path), None, f"the value of {name} is not UTF-8 text. Save the file as UTF-8.")
    return variables


def load_env() -> dict[str, str]:
    """The environment, over ./.env, over the user's file. The process's own environment is not changed."""
    saved = usable_variables(user_env_file()) | usable_variables(Path(".env"))
    return saved | {name: value for name, value in os.environ.items() if value or name not in saved}


def save_variable(name: str, value: str | None) -> None:
    """Sets or removes one variable in the user's file, which is replaced whole and stays private."""
    path = user_env_file()
    kept = "".join(line.original.string for line in _lines(path) if line.key != name)
    kept += "\n" if kept and not kept.endswith("\n") else ""
    if value is not None:
        escaped = value.replace("\\", "\\\\").replace("'", "\\'")
        kept += f"{name}='{escaped}'\n"
    write_private(path, kept)


def expand(text: str, env: Mapping[str, str]) -> str:
    """Fills in `${VAR}`, its other spelling `${env:VAR}`, and `${VAR:-default}`."""

    def value(match: re.Match[str]) -> str:
        found = env.get(match[1]) or match[2]
        if found is None:
            raise ConfigError(f"{match[1]} is not set. Export it, or run: conjure config set {match[1]}")
        return found

    return _VARIABLE.sub(value, text)


def variables_in(text: str) -> list[str]:
    return [match[1] for match in _VARIABLE.finditer(text)]


def expand_for_server(text: str, config: Config, env: Mapping[str, str]) -> str:
    return expand(text, {**env, "workspaceFolder": str(config.folder)})


def private_files_of(server: McpServerConfig, config: Config, env: Mapping[str, str]) -> Iterator[Path]:
    for path in filter(None, (server.env_file, server.oauth.private_key_file if server.oauth else None)):
        with suppress(ConfigError):  # with a variable missing, it is never read
            yield config.resolve(expand_for_server(path, config, env))


def secret_values(config: Config, env: Mapping[str, str]) -> dict[str, str]:
    """Everything to mask, each with a name for it."""
    names = [llm.api_key_env or "" for llm in config.llms.values()]
    names += [str(options.get("api_key_env")) for options in config.engines.values()]
    for name, text in _settings(config):
        if _SECRET_NAME.search(name):
            names += variables_in(text)
    found = [(env[name], name) for name in names if name in env]
    found += [(password, "STORE_PASSWORD") for password in locations.passwords()]
    found += [*_secrets_among(sorted(env.items())), *written_secrets(config).items()]
    # A file's value is a secret even when the environment overrides it, or when only an agent would read it.
    sections = (config.root, config.org, config.workflow)
    folders = {config.resolve(section.sandbox_dir or ".") for section in sections if section}
    files = (path for folder in {Path.cwd(), config.folder, *folders} for path in _env_files(folder))
    named = {path for one in config.mcp_servers.values() for path in private_files_of(one, config, env)}
    for path in sorted({user_env_file(), *files, *named}):
        try:
            found += _secrets_among(read_env_file(path).items())
            if path in named and path.is_file() and (text := read_text(path, "replace")).startswith("-----"):
                found.append((text, "PRIVATE_KEY"))
        except ConfigError:
            continue  # a file that we cannot read holds nothing that our tools could leak
    return _in_every_form(found) | login_secrets(logins.all_secrets())


def login_secrets(tokens: Iterable[str]) -> dict[str, str]:
    return _in_every_form((token, logins.SECRET_NAME) for token in tokens)


def _in_every_form(found: Iterable[tuple[str, str]]) -> dict[str, str]:
    return _plausible((form, name) for value, name in _plausible(found).items() for form in _forms(value))


def _forms(secret: str) -> list[str]:
    """As it is, as JSON, Python and URLs write it, and line by line, as `cat -n` and Grep show it."""
    escaped = [json.dumps(secret), json.dumps(secret, ensure_ascii=False), repr(secret)]
    escaped += [json.dumps(form[1:-1], ensure_ascii=False) for form in escaped]  # a result that holds JSON
    lines = [
        line for line in re.split(r"\n|\\n", secret) if len(line) >= MIN_LINE_CHARS and "-----" not in line
    ]
    return [
        secret,
        *(form[1:-1] for form in escaped),
        unquote(secret),
        quote(secret, "", errors="replace"),
        *lines,
    ]


def written_secrets(config: Config) -> dict[str, str]:
    """Secrets that were typed into the config itself rather than named by a variable."""
    return _plausible((text, name) for text, name in _secrets_among(_settings(config)) if "${" not in text)


def _env_files(folder: Path) -> Iterator[Path]:
    found = (path for pattern in (".env*", "*.env", "*/.env") for path in folder.glob(pattern))
    return (path for path in found if not any(fnmatch(path.name.lower(), name) for name in EXAMPLES))


def _lines(path: Path, errors: str = "strict") -> list[Any]:
    from dotenv.parser import parse_stream

    if not os.path.isfile(path):  # a virtual environment is often called .env too
        return []
    return list(parse_stream(io.StringIO(read_text(path, errors))))


def extra_body_settings(config: Config) -> Iterator[tuple[str, str]]:
    """Each text in an `extra_body`, with its key."""
    holders = (*config.llms.values(), config.root, *(config.org.agents if config.org else ()))
    bodies = [(holder.settings or {}).get("extra_body") for holder in holders if holder]
    for body in bodies:  # it grows as nested mappings are found
        for name, value in body.items() if isinstance(body, Mapping) else ():
            yield from [(name, value)] if isinstance(value, str) else ()
            bodies.append(value)


def _settings(config: Config) -> Iterator[tuple[str, str]]:
    for llm in config.llms.values():
        yield from (*llm.headers.items(), ("url", llm.base_url or ""))
    yield from (*extra_body_settings(config), *config.sandbox.env.items())
    for server in config.mcp_servers.values():
        yield from (*server.headers.items(), *server.env.items(), ("url", server.url or ""))
        if oauth := server.oauth:
            yield "client_secret", oauth.client_secret or ""
            if provider := oauth.identity_provider:
                yield from (("client_secret", provider.client_secret or ""), ("id_token", provider.id_token))
        for before, argument in zip(("", *server.args), server.args, strict=False):
            flag, equals, value = argument.partition("=")
            if equals:
                yield flag, value
            yield (before if before.startswith("--") and not argument.startswith("-") else ""), argument
    for options in config.engines.values():
        for pairs in (options, *(value for value in options.values() if isinstance(value, Mapping))):
            yield from ((name, value) for name, value in pairs.items() if isinstance(value, str))


def _secrets_among(pairs: Iterable[tuple[str, str]]) -> Iterator[tuple[str, str]]:
    """Each secret, with its name."""
    for name, value in pairs:
        label = name.strip("-").replace("-", "_") if re.fullmatch(r"[\w-]{1,60}", name) else "URL"
        is_path = value.startswith(("./", "../", "~/")) or (value.startswith("/") and os.path.exists(value))
        is_setting = not _SURE_NAME.search(name) and _SETTING.fullmatch(value)
        if _SECRET_NAME.search(name) and not (is_path or is_setting):
            yield re.sub(r"(?i)^(bearer|basic|token)\s+", "", value), label
        for match in _IN_URL.finditer(value):
            yield (match[1], f"{label}_PASSWORD") if match[1] else (match[2] or match[3], f"{label}_KEY")


def _plausible(found: Iterable[tuple[str, str]]) -> dict[str, str]:
    names: dict[str, str] = {}
    for value, name in found:
        if len(value := value.strip()) >= MIN_SECRET_CHARS and not re.fullmatch(_WORD, value):
            names.setdefault(value, name)
    return names
