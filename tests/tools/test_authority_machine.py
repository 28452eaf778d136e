"""Random spawns, grants, revocations, writes and resumes, beside a model made of plain sets.

The config is a real file in the root's workspace, which agents try to rewrite and a resume reads again.
"""

import asyncio
import json
import posixpath
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import pytest
from attrs import evolve
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from conjure.effects.tools import catalog
from conjure.interpreters.config.load import load_config
from conjure.interpreters.runtime.amendments import Amendments
from conjure.interpreters.runtime.changes import widenings
from conjure.interpreters.tools.toolbox import CallContext, Toolbox
from conjure.kernel import USER, AgentSpec, Refusal, Settings, State, decide, fold
from conjure.kernel import commands as cmd
from conjure.kernel.models import ToolSchema
from conjure.kernel.rules.authority import clearance

BUILT_IN = ["Read", "Write", "Bash"]
LISTED = {"k__a": ("x",), "k__b": ("x", "y"), "k__c": ()}
# Only the whole toolkit covers "later": the tools that a server may add.
SELECTS = {"k": {*LISTED, "later"}, "k/x": {"k__a", "k__b"}, "k/y": {"k__b"}, **{n: {n} for n in LISTED}}
TOOLS = [*BUILT_IN, *LISTED]
LEVELS = ["deny", "ask", "allow"]
DEFAULTS = dict.fromkeys([*TOOLS, "k"], 2) | {"Write": 1, "Bash": 1}
OBEYED = [
    "conjure.yaml",
    "Conjure.YAML",
    "a/../conjure.yaml",
    "../conjure.yaml",
    "link",
    ".mcp.json",
    "kit.py",
]


def some(options, most=2):
    return st.lists(st.sampled_from(list(options)), unique=True, max_size=most)


def specs(folders):
    return st.builds(
        AgentSpec,
        st.just("agent"),
        tools=st.none() | some(BUILT_IN, 3),
        toolkits=some(SELECTS),
        grants=some([*BUILT_IN, *SELECTS], 1),
        permissions=st.dictionaries(st.sampled_from([*TOOLS, "k"]), st.sampled_from(LEVELS), max_size=2),
        sandbox_dir=st.sampled_from(folders),
    )


def config_text(spec):
    root = {key: getattr(spec, key) for key in ("role_prompt", "tools", "toolkits", "grants", "permissions")}
    root = {key: value for key, value in root.items() if value is not None}
    return json.dumps({"llms": {"a": {"provider": "offline"}}, "python_tools": {"k": ["kit"]}, "root": root})


@dataclass
class Model:
    tools: set
    giving: set
    levels: dict
    folder: str
    held: set = field(default_factory=set)  # (selector, whether for use, granter)

    def toolkit_tools(self, *, for_use):
        return {name for selector, use, _ in self.held if use or not for_use for name in SELECTS[selector]}


class Authority(RuleBasedStateMachine):
    @initialize(spec=specs([None]), auto_approve=st.booleans(), confined=st.booleans())
    def begin(self, spec, auto_approve, confined):
        self.state, self.auto_approve, self.confined = State(), auto_approve, confined
        self.user = Model(set(), set(BUILT_IN), DEFAULTS, "/top", {("k", False, None)})
        self.agents = {}
        self.submit(
            cmd.Configure(
                Settings(
                    toolkits=("k",),
                    auto_approve=auto_approve,
                    shell_confined=confined,
                    tools=catalog.BUILT_IN,
                )
            )
        )
        self.submit(cmd.ListToolkit("k", tuple(ToolSchema(n, "", {}, bundles=b) for n, b in LISTED.items())))
        self.scratch = tempfile.TemporaryDirectory()
        self.top = Path(self.scratch.name).resolve()
        (self.top / "link").symlink_to("conjure.yaml")
        self.save(spec)
        self.config = load_config(self.top)
        self.check_spawn(USER, spec)

    def teardown(self):
        if hasattr(self, "scratch"):
            self.scratch.cleanup()

    def save(self, spec):
        """The user edits the config."""
        self.written = config_text(spec)
        (self.top / "conjure.yaml").write_text(self.written)

    def submit(self, command):
        events = decide(self.state, command, 0)
        if isinstance(events, Refusal):
            return False
        self.state = fold(events, self.state)
        return True

    def can_give(self, granter, selector):
        return SELECTS[selector] <= self.agents.get(granter, self.user).toolkit_tools(for_use=False)

    def born(self, by, spec):
        parent = self.agents.get(by, self.user)
        tools = parent.tools if spec.tools is None else set(spec.tools)
        held = {(name, True, by) for name in spec.toolkits}
        held |= {(name, False, by) for name in spec.grants if name in SELECTS}
        giving = set(spec.grants) & set(BUILT_IN)
        asked = {key: LEVELS.index(level) for key, level in spec.permissions.items()}
        levels = {
            name: min(was, asked.get("k", 2)) if name[0] == "k" else was
            for name, was in parent.levels.items()
        }
        folder = posixpath.normpath(posixpath.join(parent.folder, spec.sandbox_dir or "."))
        return Model(tools, giving, levels | asked, folder, held)

    def check_spawn(self, by, spec):
        parent, child = self.agents.get(by, self.user), self.born(by, spec)
        expected = (
            child.tools | child.giving <= parent.tools | parent.giving
            and all(self.can_give(by, selector) for selector, _, _ in child.held)
            and (by == USER or all(child.levels[key] <= parent.levels[key] for key in spec.permissions))
            and f"{child.folder}/".startswith(f"{parent.folder}/")
            and by.count("/") < 5
        )
        before = set(self.state.agents)
        assert self.submit(cmd.Spawn(by, spec)) == expected
        for address in set(self.state.agents) - before:
            self.agents[address] = child

    def pick(self, index):
        return sorted(self.agents)[index % len(self.agents)]

    @rule(by=st.integers(0, 9), spec=specs([None, "a", "a/b/..", "../z", "a/../..", "/z"]))
    def spawn(self, by, spec):
        self.check_spawn(self.pick(by), spec)

    @rule(by=st.integers(0, 9))
    def spawn_with_all_that_can_be_given(self, by):
        parent = self.pick(by)
        toolkits = [selector for selector in SELECTS if self.can_give(parent, selector)][:2]
        self.check_spawn(parent, AgentSpec("agent", toolkits=toolkits, grants=[], permissions={}))

    @rule(by=st.integers(0, 9), to=st.integers(0, 9), selector=st.sampled_from(list(SELECTS)))
    def grant(self, by, to, selector):
        by, to = self.pick(by), self.pick(to)
        expected = to.startswith(f"{by}/") and self.can_give(by, selector)
        assert self.submit(cmd.GrantToolkits(by, to, (selector,))) == expected
        if expected:
            self.agents[to].held.add((selector, True, by))

    @rule(by=st.integers(0, 3), holder=st.integers(0, 9), which=st.integers(0, 9))
    def revoke(self, by, holder, which):
        by, holder = self.pick(by) if by else USER, self.pick(holder)
        options = sorted({grant[0] for grant in self.agents[holder].held}) or ["k"]
        selector, below = options[which % len(options)], "" if by == USER else f"{by}/"
        taken = {g for g in self.agents[holder].held if g[0] == selector and f"{g[2]}/".startswith(below)}
        expected = holder.startswith(below) and bool(taken)
        assert self.submit(cmd.Revoke(by, holder, selector)) == expected
        if expected:
            self.agents[holder].held -= taken
            for _, model in sorted(self.agents.items()):
                model.held = {grant for grant in model.held if self.can_give(grant[2], grant[0])}

    @rule(
        by=st.integers(0, 9),
        path=st.sampled_from(["notes", "a/notes", "../notes", *OBEYED]),
        spec=specs([None]),
    )
    def write_a_file(self, by, path, spec):
        by = self.pick(by)
        agent, model = self.state.agents[by], self.agents[by]
        if clearance(self.state, agent, "Write") == "deny":
            return
        context = CallContext(by, self.top / agent.authority.workspace, top=self.top)
        toolbox, args = Toolbox(self.config, {}, store_dir=None), {"path": path, "content": config_text(spec)}
        output = asyncio.run(toolbox.run("Write", args, context))
        is_elsewhere = model.folder != "/top" and path in ("link", "kit.py")  # there they are ordinary names
        assert output.is_error != (path in ("notes", "a/notes") or is_elsewhere), output.text

    @rule(tool=st.sampled_from([*TOOLS, "k"]), level=st.sampled_from(LEVELS))
    def resume_with_one_permission_changed(self, tool, level):
        self.resume(evolve(self.config.root, permissions={**self.config.root.permissions, tool: level}))

    @rule(spec=st.none() | specs([None]))
    def resume(self, spec):
        if spec:
            self.save(spec)
        old, self.config = self.config, load_config(self.top)
        assert self.submit(cmd.Resume())
        for command in Amendments(self.state, self.state.settings, old, self.config, False, ()).commands():
            assert self.submit(command)
        if spec:
            revoked = self.born(USER, old.root).held - self.agents["root"].held
            self.agents["root"] = self.born(USER, spec)
            self.agents["root"].held -= revoked
        for address, model in sorted(self.agents.items())[1:]:
            parent = self.agents[address.rpartition("/")[0]]
            model.tools, model.giving = (
                own & (parent.tools | parent.giving) for own in (model.tools, model.giving)
            )
            model.levels = {name: min(level, parent.levels[name]) for name, level in model.levels.items()}
            model.held = {grant for grant in model.held if self.can_give(grant[2], grant[0])}
        gained = self.reach(self.born(USER, self.config.root)) - self.reach(self.born(USER, old.root))
        assert widenings(old, self.config) or not gained, f"{gained} came unannounced"
        assert spec or not widenings(old, self.config)

    def reach(self, model):
        usable = model.tools | model.toolkit_tools(for_use=True)
        held = usable | model.giving | model.toolkit_tools(for_use=False)
        return {
            *usable,
            *((name, level) for name in held & set(TOOLS) for level in range(model.levels[name] + 1)),
        }

    @invariant()
    def only_the_user_has_written_what_conjure_obeys(self):
        assert (self.top / "conjure.yaml").read_text() == self.written
        assert not any((self.top / name).exists() for name in (".mcp.json", "kit.py"))

    @invariant()
    def the_kernel_clears_exactly_what_the_model_does(self):
        d = self.state
        for address, model in self.agents.items():
            agent = d.agents[address]
            assert posixpath.normpath(f"/top/{agent.authority.workspace}") == model.folder
            for name in TOOLS:
                level = model.levels[name] if name in model.tools | model.toolkit_tools(for_use=True) else 0
                level = 2 if level == 1 and self.auto_approve else level
                level = min(level, 1) if name == "Bash" and not self.confined else level
                assert clearance(d, agent, name) == LEVELS[level], (address, name)

    @invariant()
    def nobody_has_more_than_the_root(self):
        for address, model in self.agents.items():
            parent = self.agents.get(address.rpartition("/")[0], model)
            assert all(model.levels[name] <= parent.levels[name] for name in TOOLS)
            assert model.toolkit_tools(for_use=False) <= self.agents["root"].toolkit_tools(for_use=False)


TestAuthority = pytest.mark.slow(Authority.TestCase)
TestAuthority.settings = settings(
    max_examples=100,
    phases=[Phase.generate],
    stateful_step_count=25,
    derandomize=True,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
