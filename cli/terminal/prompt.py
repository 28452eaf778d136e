"""The REPL on a terminal. One prompt stays open for the whole session, and output is printed above it."""

import asyncio
import signal
from collections.abc import Iterator, Sequence
from contextlib import suppress

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import CompleteEvent, Completer, Completion
from prompt_toolkit.document import Document
from prompt_toolkit.enums import DEFAULT_BUFFER
from prompt_toolkit.filters import has_focus
from prompt_toolkit.formatted_text import ANSI
from prompt_toolkit.history import InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output.vt100 import Vt100_Output
from rich.console import RenderableType
from rich.text import Text

from conjure.cli.common.output import console
from conjure.cli.terminal import drawing
from conjure.cli.terminal.controls import Controls
from conjure.cli.terminal.dialogue import Dialogue

FRAME_S = 0.06
SHOWN_ON_RETURN = 30  # items of a session that is taken up again
KEYS = [
    ("Alt+Enter, or \\ Enter", "Start a new line"),
    ("Tab, Up, Ctrl+R", "Complete, recall, search what you typed before"),
    ("Ctrl+C", "Interrupt the turn, or clear the line"),
    ("Ctrl+D", "Leave"),
]


class Prompt:
    def __init__(self, dialogue: Dialogue) -> None:
        self._dialogue, self._console = dialogue, console()
        self._above = ANSI("")
        self._leaving = False
        dialogue.controls.keys = KEYS
        self._session: PromptSession[None] = PromptSession(
            lambda: self._above,
            multiline=True,
            prompt_continuation="  ",
            history=InMemoryHistory(dialogue.history()),
            completer=_Words(dialogue.controls),
            complete_while_typing=False,
            reserve_space_for_menu=5,
            key_bindings=self._keys(),
            erase_when_done=True,
        )
        self._app = self._session.app
        if isinstance(self._app.output, Vt100_Output):
            self._app.output.enable_cpr = False  # nothing here needs the cursor's row, and asking can stall
        self._session.default_buffer.on_text_changed += lambda buffer: dialogue.typing(buffer.text)

    def run(self) -> None:
        """Returns when the user leaves, the terminal closes or the session stops."""
        with suppress(EOFError, OSError):
            asyncio.run(self._run())

    async def _run(self) -> None:
        for number in (signal.SIGHUP, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, setattr, self, "_leaving", True)
        self._draw(self._dialogue.refresh(SHOWN_ON_RETURN) or [])
        await self._session.prompt_async(pre_run=self._start_following, set_exception_handler=False)

    def _start_following(self) -> None:
        self._app.create_background_task(self._follow())

    async def _follow(self) -> None:
        size = self._app.output.get_size()
        try:
            while not self._leaving:
                self._leaving = self._dialogue.mirror.ended
                things, was, size = self._dialogue.refresh(), size, self._app.output.get_size()
                if things is not None or size != was:
                    self._draw(things or [])
                await asyncio.sleep(FRAME_S)
        except OSError:  # the terminal has gone
            pass
        finally:
            if self._app.future and not self._app.future.done():
                self._app.exit()

    def _draw(self, things: Sequence[RenderableType]) -> None:
        dialogue, output = self._dialogue, self._app.output
        height, width = output.get_size()
        dialogue.controls.width = width
        if things:
            text = drawing.ansi(self._console, things, width)
            # prompt_toolkit's own way leaves raw mode to print, and keys typed just then are garbled.
            self._app.renderer.erase()
            output.write_raw(text)
            output.flush()
        hint = "Ctrl+C interrupts" if dialogue.is_busy else ":help"
        status = drawing.line(drawing.status_line(dialogue.session), (f" · {hint}", "dim"))
        live = dialogue.live_lines(self._console, width - 1, height)
        lines = [*live, *([] if dialogue.asking else [Text(), status]), Text("›", "bold cyan")]
        self._above = ANSI(drawing.ansi(self._console, lines, width - 1).removesuffix("\n") + " ")
        self._app.invalidate()

    def _keys(self) -> KeyBindings:
        keys = KeyBindings()
        typing = has_focus(DEFAULT_BUFFER)  # as opposed to searching

        @keys.add("enter", filter=typing)
        def enter(event: KeyPressEvent) -> None:
            buffer = event.current_buffer
            if buffer.document.text_before_cursor.endswith("\\"):
                buffer.delete_before_cursor()
                buffer.insert_text("\n")
            elif buffer.text.strip():
                self._dialogue.enter(buffer.text)
                buffer.reset(append_to_history=True)

        @keys.add("escape", "enter", filter=typing)
        def new_line(event: KeyPressEvent) -> None:
            event.current_buffer.insert_text("\n")

        @keys.add("c-c", filter=typing)
        @keys.add("<sigint>")
        def interrupt(event: KeyPressEvent) -> None:
            if self._dialogue.is_busy or not event.current_buffer.text:
                self._dialogue.interrupt()
            else:
                event.current_buffer.text = ""

        return keys


class _Words(Completer):
    def __init__(self, controls: Controls) -> None:
        self._controls = controls

    def get_completions(self, document: Document, complete_event: CompleteEvent) -> Iterator[Completion]:
        before = document.text_before_cursor
        for word in self._controls.completions(before):
            command = self._controls.commands.get(word[1:]) if word.startswith(":") else None
            yield Completion(
                word, -len(before.rpartition(" ")[2]), display_meta=command.summary if command else ""
            )
