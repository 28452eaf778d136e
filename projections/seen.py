"""What an agent's model had not been sent at some event, or was sent only in part."""

from collections.abc import Callable, Iterator
from typing import Literal

from attrs import frozen

from conjure.effects.turns.build_request import Transcript
from conjure.effects.turns.handles import file_handle
from conjure.effects.turns.request import Shown, files_of
from conjure.effects.turns.showing import Display, Fit, within_sight
from conjure.kernel import events as ev
from conjure.kernel.content import PDF, Content, page_count
from conjure.kernel.models import ModelInfo
from conjure.kernel.state import Item, MailItem, ModelReply, State
from conjure.projections.text import count


@frozen
class Mark:
    kind: Literal["unseen", "compacted", "partial"]
    text: str


UNREAD = Mark("unseen", "The model has not seen this.")
RESULT_UNSENT = Mark("unseen", "The model has not seen this result.")
COMPACTED = Mark("compacted", "The model now has only a summary of this.")
WITHHELD = Mark("unseen", "The provider refused a request that held this, so the model is not sent it.")


class _Watched(Transcript):
    """Notes what the real rendering cuts, so that no limit is worked out a second time."""

    def __init__(self, d: State, address: str, model: ModelInfo) -> None:
        super().__init__(d, address, model, d.conversations[address].squeeze)
        self.rendered: set[str] = set()
        self.cut: dict[str, int] = {}  # by handle, the length of the whole
        self.files: dict[str, tuple[list[Content], tuple[Shown, ...]]] = {}

    def _excerpt(self, text: str, handle: str, limit: int) -> str:
        self.rendered.add(handle)
        if len(text) > limit:
            self.cut[handle] = len(text)
        return super()._excerpt(text, handle, limit)

    def _with_files(
        self, display: Display, source: str, text: str, files: list[Content], fit: Fit
    ) -> tuple[str, tuple[Shown, ...]]:
        def noting(text: str, handle: str, sharing: int) -> str:
            self.rendered.add(handle)
            return fit(text, handle, sharing)

        text, shown = super()._with_files(display, source, text, files, noting)
        self.files[source] = files, shown
        return text, shown


class Seen:
    """As of `d`, which keeps its past. `step` is the agent's latest step up to there."""

    def __init__(self, d: State, address: str, step: ev.CallStarted | None) -> None:
        self._d, self._address = d, address
        self._marks: dict[str, Mark | None] = {}  # by the id of a message, a model call or a tool call
        box, talk = d.mailboxes[address], d.conversations.get(address)
        self._is_model = bool(d.agents[address].profile.model)
        self._otherwise = COMPACTED if talk and talk.summary else None
        if talk:
            upto = max(step.upto if step else 0, talk.first)
            for item in talk.between(upto):
                self._mark_all(item, lambda source: RESULT_UNSENT if source in d.tools else UNREAD)
            if d.rules != ev.RULES_VERSION:  # what other rules cut cannot be worked out again
                for item in talk.between(talk.first, upto):
                    self._mark_all(item, lambda source: None)
            elif step and (model := d.models.get(step.model)):
                self._mark_sent(model, upto)
            self._marks |= dict.fromkeys(talk.withheld, WITHHELD)
        self._marks |= {key: UNREAD for key in box.inbox[box.cursor :] if key not in box.taken}

    def of_mail(self, mail: ev.Sent) -> Mark | None:
        is_for_model = self._is_model and mail.to == self._address
        return self._marks.get(mail.id, self._otherwise) if is_for_model else None

    def of_reply(self, call: str) -> Mark | None:
        return self._marks.get(call, self._otherwise)

    def of_result(self, call: str) -> Mark | None:
        return self._marks.get(call, self._otherwise) if self._d.tools[call].outcome else None

    def _mark_sent(self, model: ModelInfo, upto: int) -> None:
        watched = _Watched(self._d, self._address, model)
        talk = watched.talk
        first = talk.dropped if model.outside else talk.first  # an engine keeps what it was sent
        messages = [*watched.compacted(), *watched.messages(first, upto)]
        if model.sight and not model.outside:
            messages = within_sight(messages, model.sight, self._d.settings.prompts)
        in_sight = {one.handle for message in messages for one in files_of(message)}

        def mark(source: str) -> Mark | None:
            text = " ".join(_shortfalls(watched, source, in_sight))
            return Mark("partial", text) if text else None

        self._marks |= {key: mark(key) for key in talk.kept if key in watched.rendered}
        for item in talk.between(first, upto):
            self._mark_all(item, mark)

    def _mark_all(self, item: Item, mark: Callable[[str], Mark | None]) -> None:
        if isinstance(item, MailItem):
            self._marks |= {key: mark(key) for key in item.mail}
        elif isinstance(item, ModelReply):
            self._marks[item.call] = None
            for key in item.tool_calls:
                outcome = (self._d.tools[key].outcome if key in self._d.tools else None) or {}
                carried = [outcome["reply"]] if "reply" in outcome else outcome.get("mail", ())
                for one in (key, *carried):
                    self._marks[one] = mark(key)


def _shortfalls(watched: _Watched, source: str, in_sight: set[str]) -> Iterator[str]:
    if whole := watched.cut.get(source):
        yield f"The model saw only the start and end of these {whole:,} characters."
    files, shown = watched.files.get(source, ([], ()))
    for index, file in enumerate(files):
        handle = file_handle(source, index)
        one = next((one for one in shown if one.handle == file_handle(source, index, one.first_page)), None)
        pages = page_count(file.text)
        if one and one.handle not in in_sight:
            yield f"{file.name} was taken out, to make room for later files."
        elif one and file.media_type == PDF and one.count < pages:
            yield f"The model saw pages {one.first_page} to {one.last_page} of the {pages} in {file.name}."
        elif handle in watched.cut:
            yield f"The model saw only the start and end of the text of {file.name}."
        elif not one and handle not in watched.rendered:
            yield f"The model was told of {file.name}, but not shown it."
        elif not one and file.media_type == PDF:
            yield f"The model saw only the text of {file.name}, not its {count(pages, 'page')}."
