"""The root of a session for a script or function. It is passive, and holds what `workflow:` allows."""

from collections.abc import Iterable
from pathlib import Path

from attrs import evolve

from conjure.effects.tools.catalog import DEFAULT_TOOLS
from conjure.interpreters.config.model import Config
from conjure.kernel.ids import ROOT
from conjure.kernel.spec import AgentSpec
from conjure.kernel.state import State

PROGRAM = "workflow"
ROOT_PROMPT = "Runs a workflow script."
FUNCTION_PROMPT = "Runs a durable function."


def workflow_root(config: Config) -> AgentSpec:
    policy = config.workflow
    return AgentSpec(
        ROOT_PROMPT,
        label=PROGRAM,
        engine="program",
        tools=policy.tools,
        toolkits=policy.toolkits,
        permissions=policy.permissions,
        budget=policy.budget,
        sandbox_dir=policy.sandbox_dir,
    )


def function_root(config: Config, toolkits: Iterable[str]) -> AgentSpec:
    """The user's own Python may also spawn agents that spawn, and give them the toolkits that it brought."""
    spec = workflow_root(config)
    held = tuple(dict.fromkeys([*config.workflow.toolkits, *toolkits]))
    return evolve(
        spec, role_prompt=FUNCTION_PROMPT, tools=(*config.workflow.tools, *DEFAULT_TOOLS), toolkits=held
    )


def workflow_folder(config: Config) -> Path:
    """The current folder, unless the config names one."""
    written = config.workflow.sandbox_dir != "." or ("workflow", "sandbox_dir") in config.lines
    return config.resolve(config.workflow.sandbox_dir) if written else Path.cwd()


def is_workflow(state: State) -> bool:
    root = state.agents.get(ROOT)
    return (
        root is not None
        and root.profile.engine == "program"
        and root.profile.role_prompt in (ROOT_PROMPT, FUNCTION_PROMPT)
    )


def is_for_functions(state: State) -> bool:
    return is_workflow(state) and state.agents[ROOT].profile.role_prompt == FUNCTION_PROMPT
