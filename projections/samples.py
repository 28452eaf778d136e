"""The tasks that an org's roles did in one log, each with all that the role had seen and what it answered."""

from collections.abc import Iterable, Iterator

import orjson
from attrs import frozen

from conjure.effects.programs.org.chart import org_of
from conjure.effects.programs.org.tools import text_of
from conjure.effects.turns.build_request import Transcript, as_prose
from conjure.effects.turns.router import shortened
from conjure.kernel import events as ev
from conjure.kernel.machine import Fold
from conjure.kernel.state import ModelReply, State
from conjure.support.values import as_text, digest

SAMPLE_CHARS = 8000


@frozen
class Sample:
    org: str
    role: str
    model: str
    key: str  # the same for the same request, so that repeating a goal adds no evidence
    task: str
    answer: str


def samples(events: Iterable[ev.Event]) -> Iterator[Sample]:
    past = Fold(keeps_past=True)
    for event in events:
        if isinstance(event, ev.Sent) and event.kind == "reply" and (sample := _sample(past.view, event)):
            yield sample
        past.add(event)


def _sample(d: State, reply: ev.Sent) -> Sample | None:
    agent, talk = d.agents[reply.from_], d.conversations.get(reply.from_)
    if not (talk and reply.in_reply_to and (org := org_of(d, agent))) or agent.profile.engine != "api":
        return None
    steps = [(n, item) for n, item in enumerate(talk.items) if isinstance(item, ModelReply)]
    model = d.models.get(steps[-1][1].model) if steps else None
    answer = as_text(reply.body) if reply.tag == "vote" else text_of(reply.body)
    if model is None or model.provider == "offline" or not answer.strip():
        return None
    transcript = Transcript(d, agent.id, model)
    prose = as_prose([*transcript.compacted(), *transcript.messages(talk.first, steps[-1][0])])
    asked = " ".join(as_text(d.messages[reply.in_reply_to].body).casefold().split())
    task = shortened(prose.strip(), SAMPLE_CHARS)
    role, key = agent.profile.label or "", digest(orjson.dumps(asked))
    return Sample(org["name"], role, model.id, key, task, shortened(answer, SAMPLE_CHARS))
