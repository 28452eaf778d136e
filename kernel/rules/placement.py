"""Which engine and model run an agent. The engines are those of the logged catalog."""

from conjure.kernel.events import Authority
from conjure.kernel.ids import lineage
from conjure.kernel.models import ModelInfo, model_named
from conjure.kernel.rules.authority import has_trait, may_run, permission
from conjure.kernel.rules.patterns import patterns_of
from conjure.kernel.rules.transaction import refuse
from conjure.kernel.spec import AUTO, PASSIVE, SCRIPTED, AgentSpec
from conjure.kernel.state import Agent, State
from conjure.support.spelling import did_you_mean


def place(d: State, parent: Agent | None, spec: AgentSpec) -> tuple[str, ModelInfo | None]:
    engine = spec.engine or AUTO
    if engine in (SCRIPTED, PASSIVE):
        return engine, None
    if engine != AUTO and engine not in (known := {model.engine for model in d.settings.models}):
        refuse("bad_spec.engine", given=engine, hint=did_you_mean(engine, (AUTO, SCRIPTED, PASSIVE, *known)))
    if spec.model or spec.llm:
        model = find_model(d, spec.model, spec.llm, engine)
    elif engine == AUTO and (not d.settings.models or spec.role_prompt.startswith(d.settings.behaviors)):
        return SCRIPTED, None
    else:
        model = _inherited(d, parent, engine)
    return model.engine, model


def find_model(d: State, name: str | None, llm: str | None = None, engine: str = AUTO) -> ModelInfo:
    """With no name, the first that the llm and engine leave."""
    models = [m for m in d.settings.models if engine in (AUTO, m.engine)]
    if llm:
        models = [m for m in models if m.llm == llm or (m.outside and engine != AUTO)]
    if found := next(iter(models), None) if name is None else model_named(models, name):
        return found
    known, wanted = [m.id for m in d.settings.models], name or llm or engine
    key = "unknown_model" if known else "unknown_model.none"
    refuse(key, given=wanted, hint=did_you_mean(wanted, known), known=", ".join(known[:12]))


def _inherited(d: State, parent: Agent | None, engine: str) -> ModelInfo:
    above = [d.agents[address].profile.model for address in lineage(parent.id)] if parent else []
    own = d.models.get(above[0] or "") if above else None
    for key in (own.id if own and own.keeps_children else None, d.settings.default_model, *above):
        if key and (model := d.models.get(key)) and engine in (AUTO, model.engine):
            return model
    return find_model(d, None, None, engine)


def check_model(d: State, address: str, held: Authority, model: ModelInfo) -> None:
    """Whether this agent may run on this model, under the ceilings that are above it now."""
    if not may_run(d, held, model.id):
        allowed = ", ".join([m.id for m in d.settings.models if may_run(d, held, m.id)][:12]) or "none"
        refuse("model_denied", model=model.id, allowed=allowed)
    shells = [tool for tool in held.tools if has_trait(d, tool, "runs_commands")]
    if model.needs_shell and any("deny" in patterns_of(held.permissions, tool).values() for tool in shells):
        refuse("no_capability.shell_patterns", engine=model.engine.capitalize())
    if model.needs_shell and all(permission(d, held, tool) == "deny" for tool in shells):
        refuse("no_capability.shell", engine=model.engine.capitalize())
    for ceiling in () if model.rates else lineage(address):
        if (account := d.accounts.get(ceiling)) and account.budget is not None:
            key = "unpriced.outside" if model.outside else "unpriced"
            refuse(key, model=model.id, ceiling=ceiling, llm=model.llm)
