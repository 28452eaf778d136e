"""A vendor's view of the requests that it is sent. It shares no code with how they are built."""

from collections import Counter

from conjure.kernel import events as ev


def whole(request):
    messages = [
        (m.text, getattr(m, "tool_uses", 0), getattr(m, "results", 0), getattr(m, "raw", 0))
        for m in request.messages
    ]
    return [(request.model.id, request.system, request.tools), *messages]


class Vendor:
    def __init__(self):
        self.signed, self.last, self.seen = {}, {}, Counter()

    def sign(self, request):
        """Thinking, bound to all that came before it."""
        self.signed[signature := f"signature {len(self.signed)}"] = whole(request)
        return {"thinking": signature}

    def observe(self, event):
        """These are the only reasons for a conversation to do anything but grow."""
        if isinstance(event, ev.Resumed):  # the end of the log may have been lost
            self.last.clear()
        elif isinstance(event, ev.Compacted | ev.Amended | ev.Withheld) or (
            isinstance(event, ev.CallFailed) and event.fault.kind in ("overflow", "stale_thinking")
        ):
            self.last.pop(event.agent, None)

    def check(self, agent, request, last_thinking):
        """`last_thinking` is that of the reply to this agent's last request, if the reply was kept."""
        sent = whole(request)
        for index, message in enumerate(request.messages, 1):
            if raw := getattr(message, "raw", None):
                self.seen["thinking"] += 1
                assert self.signed[raw["thinking"]] == sent[:index], (
                    "thinking is bound to another conversation"
                )
        before, self.last[agent] = self.last.get(agent), (sent, request)
        if before and before[1].model == request.model and (before[1].tools or not request.tools):
            assert sent[: len(before[0])] == before[0], f"{agent}'s request does not extend its last"
            if last_thinking and self.signed[last_thinking["thinking"]] == before[0]:
                assert sent[len(before[0])][3] == last_thinking, "thinking that was valid was left out"
