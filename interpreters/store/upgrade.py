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
    """Adds the traits that format 1 knew by name, and what it kept only as words or notes."""
    if line["type"] == "configured":
        _add_traits(line["settings"])
    elif line["type"] == "noted" and line["kind"].startswith("script.") and "#" in line["by"]:
        _type_script_note(line)
    elif line["type"] == "routed":
        line["code"], _, why = line["reason"].partition(": ")
        line["certificate"] = why.split()[1] if line["code"] == "revoked" else None
    elif line["type"] == "corrected":
        line["by_check"] = line.get("cmd", {}).get("do") == "correct"
    elif line["type"] == "tool_finished" and str(line["outcome"].get("text")).startswith("[Not run again."):
        line["outcome"] |= {
            "repeated": True,
            "stale": line["outcome"]["text"].endswith("call it once more.]"),
        }


def _type_script_note(line: Json) -> None:
    """A script's executions were untyped notes."""
    line["cmd"] = {"do": "note", "by": line["by"], "kind": line["kind"]}
    kind, data = line.pop("kind").removeprefix("script."), line.pop("data")
    line["program"] = line.pop("by")
    if kind == "edit":
        line.update(type="program_edited", args=data)
    elif kind == "begin":
        line.update(type="execution_began", allowed=data)
    elif kind == "agent":
        line.update(type="request_served", request=data["id"], agent=data["agent"])
    elif kind == "scope":
        line.update(type="ceiling_named", **data)
    else:
        requests = [
            {name: entry.pop(name) for name in ("op", "id", "key", "scope", "phase") if name in entry}
            | {"data": entry}
            for entry in data["requests"]
        ]
        line.update(type="execution_stepped", step=data | {"requests": requests})


def _add_traits(settings: Json) -> None:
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
