"""The root of a session that exists to run a script. It is passive, and holds what `workflow:` allows."""

from pathlib import Path

from conjure.interpreters.config.model import Config
from conjure.kernel.ids import ROOT
from conjure.kernel.spec import AgentSpec
from conjure.kernel.state import State

PROGRAM = "workflow"
ROOT_PROMPT = "Runs a workflow script."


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


def workflow_folder(config: Config) -> Path:
    """The current folder, unless the config names one."""
    written = config.workflow.sandbox_dir != "." or ("workflow", "sandbox_dir") in config.lines
    return config.resolve(config.workflow.sandbox_dir) if written else Path.cwd()


def is_workflow(state: State) -> bool:
    root = state.agents.get(ROOT)
    return root is not None and (root.profile.engine, root.profile.role_prompt) == ("program", ROOT_PROMPT)
