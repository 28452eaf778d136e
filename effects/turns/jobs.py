"""How a combinator's request is shown to a model. It works worse on a task that is wrapped in JSON."""

from typing import Any

from conjure.kernel.ids import is_collector
from conjure.kernel.state import Envelope, State


def shown_body(d: State, mail: Envelope) -> Any:
    """A job that is a text, or its review or revision, is shown as prose. Any other stays as it is."""
    body, prompts = mail.body, d.settings.prompts
    if not (  # a request is derived as it was sent, so a session without that prompt keeps its JSON
        "review" in prompts and isinstance(body, dict) and "reply_to" in body and is_collector(mail.from_)
    ):
        return body
    fields = {
        key: text for key, text in body.items() if key != "reply_to" and (key, text) != ("feedback", None)
    }
    if not (all(isinstance(text, str) for text in fields.values()) and fields.get("item", "").strip()):
        return body
    forms = {"item": "{item}", "feedback item": prompts["revise"], "form item task": prompts["review"]}
    return form.format_map(fields) if (form := forms.get(" ".join(sorted(fields)))) else body
