"""`conjure init`: a template, under the models that this machine can reach."""

import itertools
import os
import re
import shlex
import shutil
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from conjure.cli.common.output import note, say, say_table
from conjure.interpreters.config.detect import llms_from_keys
from conjure.interpreters.config.engines import OUTSIDE_ENGINES
from conjure.interpreters.config.load import DEFAULT_NAMES, default_path
from conjure.interpreters.config.model import Config
from conjure.interpreters.config.presets import PRESETS
from conjure.interpreters.config.secrets import load_env
from conjure.interpreters.config.spelling import spelt, suggest
from conjure.interpreters.engines.catalog import problems
from conjure.interpreters.engines.declaration import CliDeclaration, declaration
from conjure.interpreters.system.installation import install_command
from conjure.support.errors import ConfigError

# Each is a config without `llms`, whose first line is a comment that describes it.
TEMPLATES = Path(__file__).parents[1] / "assets" / "templates"
_CLIS = {name: cli for name in OUTSIDE_ENGINES if issubclass(cli := declaration(name), CliDeclaration)}
_OFFLINE = """\
# No key was found, so this is a stand-in and not a model. Once you have saved a key with
# `conjure config set ANTHROPIC_API_KEY` (or OPENAI_API_KEY), delete these lines to use it.
llms:
  default: {provider: offline}
"""
_OFFER = """\
# {cli.title} is logged in here. If {vendor}'s terms let you use that login for this
# ({cli.login_terms}), run with:
#   --model {name}/{cli.models[0]}
"""


def init(
    path: Annotated[
        Path, typer.Argument(metavar="CONFIG", help="The file to write, or its folder.")
    ] = Path(),
    template: Annotated[
        str, typer.Option("--template", metavar="NAME", help="What to start from.")
    ] = "default",
    show: Annotated[bool, typer.Option("--list", help="List the templates and write nothing.")] = False,
    force: Annotated[bool, typer.Option("--force", help="Replace a file, keeping a copy.")] = False,
) -> None:
    """Looks for API keys, and asks Claude Code and Codex if they are logged in. No secret is written."""
    templates = {file.stem: file.read_text("utf-8") for file in sorted(TEMPLATES.glob("*.yaml"))}
    if show:
        say_table(
            ("Template", "What it is"), ((name, text.split("\n")[0][2:]) for name, text in templates.items())
        )
        return
    name = spelt(template, templates)
    if name is None:
        raise ConfigError(f"There is no template {template!r}. {suggest(template, templates)}")
    if path.is_dir() or not path.suffix:
        path = default_path(path) or path / DEFAULT_NAMES[0]
    if path.exists() and not force:
        raise ConfigError(f"{path} exists. Add --force to replace it, or name another file.")
    title, _, body = templates[name].partition("\n")
    # An agent on an engine that always has a shell must hold Bash, which we give to no role of an org.
    usable = [name for name, cli in _CLIS.items() if not cli.needs_shell or "root:" in body]
    models = _models_section(load_env(), usable)
    for engine, cli in _CLIS.items():
        if cli.needs_shell and f"default: {engine}/" in models:
            with_bash = rf"\1, Bash]    # {cli.title} needs Bash"
            body = re.sub(r"(?m)^(  tools: \[(?!.*filesystem).*)\]", with_bash, body)
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.exists():
        note(f"The file that was there is now {_set_aside(path)}.")
    path.write_text(f"{title}\n\n{models}\n{body}", "utf-8")
    say(f"Wrote {path}.")
    config = "" if path == default_path() else f" {shlex.quote(str(path))}"
    task = "Plan a to-do app for nurses." if re.search(r"(?m)^org:", body) else "Say what you can do for me."
    note(f'\nNext:\n  conjure check{config}\n  conjure run{config} --task "{task}"')


def _set_aside(path: Path) -> Path:
    spares = (path.with_name(f"{path.name}.old{number or ''}") for number in itertools.count())
    return Path(shutil.copy2(path, next(spare for spare in spares if not os.path.lexists(spare))))


def _models_section(env: Mapping[str, str], clis: list[str]) -> str:
    llms = llms_from_keys(env)
    # With no key in the way, each CLI is asked about its own login.
    keyless = {name: value for name, value in env.items() if not name.endswith("_API_KEY")}
    engines, offers = [], ""
    for name in (name for name in clis if not problems(Config(engines={name: {}}), keyless)):
        cli = _CLIS[name]
        # Whether another program may use such a login is a matter of the vendor's terms, so it is opt-in.
        if cli.login_terms and not env.get(cli.key_variable):
            note(f"Found {cli.title}, logged in. To run agents on that login, see the comment in the config.")
            offers += _OFFER.format(name=name, cli=cli, vendor=cli.provider.capitalize())
        else:
            engines.append(name)
    lines = ["llms:"] if llms else []
    for name, llm in llms.items():
        note(f"Found {PRESETS[llm.provider].key_env}.")
        lines += [f"  {name}:", f"    provider: {llm.provider}", f"    model: {llm.model}"]
    lines += ["engines:"] if engines else []
    for engine in engines:
        note(f"Found {_CLIS[engine].title}, logged in.")
        lines += [f"  {engine}: {{}}    # {_CLIS[engine].title}, on your own login"]
    if engines and not llms:
        lines += ["models:", f"  default: {engines[0]}/{_CLIS[engines[0]].models[0]}"]
    if lines:
        return "\n".join([*lines, offers])
    note("Found no key, so the config uses a stand-in that is not a model. For a real one:")
    note("  conjure config set ANTHROPIC_API_KEY    (or OPENAI_API_KEY), then delete llms from the config")
    extra = "" if find_spec("xllamacpp") else f", after: {install_command('local')}"
    note(f"  or change offline to local, which runs an open model on this machine{extra}")
    return _OFFLINE + offers
