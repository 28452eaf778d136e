"""The text that opens an outside turn. The engine keeps the conversation, so it is mostly the new mail."""

from conjure.effects.turns.build_request import Transcript
from conjure.effects.turns.request import ModelRequest, UserMessage
from conjure.kernel.events import CallStarted
from conjure.kernel.state import Correction, MailItem, ModelReply, State

RECAP_CHARS = 100_000
_RETRY = "[A fault or a stop cut your last turn short. Check what took effect, then go on. You were sent:]"
_RECAP = "[Your earlier mail and answers. Your tool calls are left out, but they took effect.]"


def outside_prompt(d: State, call: CallStarted, request: ModelRequest, *, remembers: bool) -> str:
    transcript, items = Transcript(d, call.agent, request.model), d.conversations[call.agent].items
    answers = (item for item in items[call.first : call.upto] if isinstance(item, ModelReply))
    earlier = [*items[: call.first], *answers]
    parts = [message.text for message in request.messages if isinstance(message, UserMessage)]
    if not any(isinstance(item, MailItem | Correction) for item in items[call.first : call.upto]):
        last = next((item for item in reversed(earlier) if isinstance(item, MailItem)), None)
        parts = [_RETRY, *([message.text] if last and (message := transcript.message(last)) else []), *parts]
    if earlier and not remembers:
        lines = []
        for item in earlier:
            if isinstance(item, ModelReply):
                lines.append(f"YOU: {item.reply.text}")
            elif message := transcript.message(item):
                lines.append(f"IN: {message.text}")
        parts = [_RECAP, "\n".join(lines)[-RECAP_CHARS:], "[Now:]", *parts]
    return "\n\n".join(parts)
