"""The tools, permissions, workspace and models that a child is born with: never more than its parent's."""

import posixpath
from collections.abc import Iterable

from conjure.kernel import events as ev
from conjure.kernel.draft import Draft
from conjure.kernel.rules.authority import is_built_in, permission, toolkit_of
from conjure.kernel.rules.transaction import refuse
from conjure.kernel.spec import (
    BUILT_IN_TOOLS,
    DEFAULT_TOOLS,
    PERMISSIONS,
    TOOL_GROUPS,
    WORKER_TOOLS,
    AgentSpec,
)
from conjure.kernel.spelling import did_you_mean
from conjure.kernel.state import Agent
from conjure.kernel.values import clip


def narrow(parent: Agent | None, spec: AgentSpec, *, model_worker: bool = False) -> ev.Authority:
    """A child's authority. The root's comes from the user, who has all.

    A model pays for each tool that it holds. So one that does a job for a program gets only the file tools.
    """
    above = parent.authority if parent else ev.Authority(_expand(DEFAULT_TOOLS))
    asked = (spec.tools, spec.grants, spec.permissions, spec.sandbox_dir, spec.models)
    if asked == (None,) * 5 and not (above.grants or model_worker):
        return above
    inherited = tuple(name for name in above.tools if name in WORKER_TOOLS) if model_worker else above.tools
    tools = inherited if spec.tools is None else _expand(spec.tools)
    grants = _expand(name for name in spec.grants or () if is_built_in(name))
    if parent and (beyond := [name for name in tools + grants if name not in above.tools + above.grants]):
        refuse("no_capability", f"{parent.id} cannot give {', '.join(beyond)}: it holds no such tool itself.")
    models = above.models if spec.models is None else (*above.models, tuple(spec.models))
    return ev.Authority(
        tools, grants, _permissions(parent, spec), _workspace(above, spec.sandbox_dir), models
    )


def _expand(names: Iterable[str]) -> tuple[str, ...]:
    tools: set[str] = set()
    for name in names:
        if not is_built_in(name):
            hint = did_you_mean(name, {*BUILT_IN_TOOLS, *TOOL_GROUPS}) or " Outside tools go under toolkits."
            refuse("bad_spec", f"There is no tool or group called {clip(name, 80)}.{hint}")
        tools.update(TOOL_GROUPS.get(name, (name,)))
    return tuple(sorted(tools))


def check_permission_keys(d: Draft, spec: AgentSpec) -> None:
    """A key that matches no tool would leave allowed what its writer meant to deny."""
    for key in spec.permissions or ():
        if "/" in key:
            refuse("bad_spec", f"{clip(key, 80)} is a bundle. Set permissions by toolkit or toolkit__tool.")
        toolkits = set(map(toolkit_of, d.settings.toolkits))
        if not is_built_in(key) and toolkit_of(key) not in toolkits:
            hint = did_you_mean(key, {*BUILT_IN_TOOLS, *TOOL_GROUPS, *toolkits})
            hint = hint or " A toolkit's tool is written toolkit__tool."
            refuse("bad_spec", f"There is no tool called {clip(key, 80)}.{hint}")


def _permissions(parent: Agent | None, spec: AgentSpec) -> dict[str, str]:
    given = dict(parent.authority.permissions) if parent else {}
    rank = PERMISSIONS.index
    # Groups and toolkits go first, so that a single tool's entry wins over them.
    for key, level in sorted(
        (spec.permissions or {}).items(), key=lambda kv: (kv[0] in BUILT_IN_TOOLS or "__" in kv[0], kv)
    ):
        if level not in PERMISSIONS:
            refuse("bad_spec", f"The permission for {clip(key, 80)} must be allow, ask or deny.")
        for tool in TOOL_GROUPS.get(key, (key,)):
            if parent and rank(level) > rank(most := permission(parent.authority, tool)):
                refuse(
                    "no_capability", f"{parent.id} cannot set {clip(tool, 80)} to {level}: its own is {most}."
                )
            given |= {
                name: min(was, level, key=rank) for name, was in given.items() if toolkit_of(name) == tool
            }
            given[tool] = level
    return dict(sorted(given.items()))


def _workspace(above: ev.Authority, folder: str | None) -> str:
    if folder is None:
        return above.workspace
    inner = posixpath.normpath(folder)
    if inner.startswith("/") or inner.split("/")[0] == ".." or "\0" in inner:
        refuse(
            "no_capability",
            f"sandbox_dir {clip(folder, 80)!r} must be a relative path inside the parent's workspace.",
        )
    return posixpath.normpath(posixpath.join(above.workspace, inner))
