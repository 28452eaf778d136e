"""Lines of format 1, as format 2 would have them. Files are never rewritten, so this is done on each read."""

from conjure.kernel.codec import Json

# Format 1 knew these by name. The tables describe what was released, and never change.
_GROUPS = {
    "primitive": "Spawn Send Recv WaitFor Call Introduce Revoke Terminate Peek ListInbox TopUp",
    "combinator": "AgentMap AgentFold AgentFilter AgentRace AgentEnsemble AgentCritic AgentSupervisor "
    "AgentFixedPoint",
    "filesystem": "Read Write Edit Glob Grep Bash",
    "network": "Network",
    "toolkit": "ToolCatalog GrantToolkits RequestToolkits",
    "models": "ModelCatalog",
    "workflow": "RunWorkflow",
    "org": "Delegate Handoff Escalate Submit Vote Remember",
}
_TRAITS = {
    "default": f"{_GROUPS['primitive']} {_GROUPS['combinator']}",
    "for_workers": f"{_GROUPS['filesystem']} Network",
    "held_by_all": "ReadOutput",
    "asks": "Write Edit Bash",
    "runs_commands": "Bash",
    "widens_authority": "RequestToolkits",
    "not_called": "Network",
}


def from_format_1(line: Json) -> None:
    """Adds the traits of tools and engines to its settings. All else reads as it is."""
    settings = line["settings"] if line["type"] == "configured" else None
    if settings is None:
        return
    tools = {tool["name"]: tool for tool in settings.get("tools", ())}
    for group, names in _GROUPS.items():
        for name in names.split():
            tools.setdefault(name, {"name": name, "description": "", "parameters": {}})["group"] = group
    for name, tool in tools.items():
        tool["traits"] = [trait for trait, names in _TRAITS.items() if name in names.split()]
    settings["tools"] = list(tools.values())
    for model in settings.get("models", ()):
        engine = model.get("engine", "api")
        model.update(outside=engine != "api", needs_shell=engine == "codex", keeps_children=engine == "codex")
