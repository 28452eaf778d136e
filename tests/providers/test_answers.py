"""A cut, filtered, empty or malformed reply is never the answer: it is mended, or the failure is named."""

import json
import threading

import pytest

from conjure import AgentFailed, AgentSpec, agent_filter, agent_fixed_point, agent_map, tool
from conjure.kernel.events import CallFinished, Compacted, ToolStarted
from conjure.projections.summary import summary
from conjure.support.json_text import conform
from conjure.testing.server import ModelServer, call, calls, raw_frames, raw_items, say
from tests.config.place import place
from tests.providers.support import WIRES, ask, assert_verifies, logged, start

__all__ = ["place"]
LENGTH = {"anthropic": "max_tokens", "openai": "max_output_tokens", "openai_compatible": "length"}
SAFE = {"type": "object", "properties": {"safe": {"type": "boolean"}}, "required": ["safe"]}
ESSAY = " ".join(f"Sentence number {n} says a little more." for n in range(30))


@tool
def note(text: str) -> str:
    """Notes something."""
    return f"noted {text}"


def run(answers, provider="openai_compatible", llm=None, **root):
    """The root's answer or error, and the requests that led to it."""
    with ModelServer(answers) as server:
        with start(server.llm(provider, **llm or {}), root, toolkits={"kit": [note]}) as rt:
            try:
                outcome = ask(rt)
            except AgentFailed as error:
                outcome = error
                assert rt.status()[0] == "failed"
        assert server.rejected == []
    assert_verifies(rt)
    return outcome, server.requests, rt


@pytest.mark.parametrize("provider", WIRES)
def test_a_cut_text_is_continued_from_its_last_words(provider):
    def respond(request):
        return ESSAY[ESSAY.index(request.last_user.partition("\n")[2]) :] if request.steps else ESSAY

    answer, requests, rt = run(respond, provider, {"max_tokens": 120})
    assert (answer, len(requests)) == (ESSAY, 3)


@pytest.mark.parametrize("rest", ["lf, and the second.", "The first half, and the second."])
def test_a_model_may_also_just_go_on_or_begin_again(rest):
    assert run([say("The first ha").stopping("length"), rest])[0] == "The first half, and the second."


@pytest.mark.parametrize("provider", WIRES)
@pytest.mark.parametrize(
    ("answer", "root"),
    [
        (say("word " * 500), {}),
        (say("never reached").thinking("hm " * 500), {}),
        (
            say('{"safe": true} No, wait. ' + "Let me see. " * 100 + '{"safe": false}'),
            {"output_schema": SAFE},
        ),
        (call("kit__note", text="x" * 2000), {"toolkits": ["kit"]}),
    ],
    ids=["text", "thinking", "schema", "call"],
)
def test_a_reply_that_never_fits_fails_and_names_max_tokens(provider, answer, root):
    error, requests, rt = run(lambda request: answer, provider, {"max_tokens": 100}, **root)
    assert (error.code, len(requests)) == ("max_tokens", 3) and "max_tokens (100)" in str(error)
    assert not logged(rt, ToolStarted)


@pytest.mark.parametrize("then", ["", "Done."])
def test_the_draft_in_a_cut_reply_is_never_the_value(then):
    cut = say('{"safe": true} Actually: {"safe": fa').stopping("length")
    assert run([cut, then, '{"safe": false}'], output_schema=SAFE)[0] == {"safe": False}


def test_a_continuation_that_repeats_a_heading_loses_no_row():
    heading = "| Country | Capital | Population | Area in km2 | Currency |\n|---|---|---|---|---|\n"
    rows = "| France | Paris | 68 | 551695 | EUR |\n| Spain | Madrid | 48 | 505990 | EUR |\n| Italy | Ro"
    cut, skipping = say(heading + rows).stopping("length"), heading + "| Italy | Rome |"
    assert run([cut, skipping, "me |"])[0] == heading + rows + "me |"
    assert run([cut, heading + rows[20:] + "me |"])[0] == heading + rows + "me |"
    assert run([cut, skipping, skipping])[0].code == "max_tokens"


def test_reasoning_that_was_cut_before_its_closing_tag_is_not_joined_to_the_answer():
    closing = "The input is unescaped.\n</think>\n\nIt is not safe."
    assert run([say("It looks safe. But let me che").stopping("length"), closing])[0] == "It is not safe."
    assert run([say("Hm.</think>See this. ").stopping("length"), closing])[0] == "See this. It is not safe."


def test_a_cut_text_is_not_completed_by_silence():
    assert run([say("The first ha").stopping("length"), "", "All of it."])[0] == "All of it."


@pytest.mark.parametrize(
    "combine",
    [
        lambda rt, spec: agent_map(rt, "root", spec, [1]),
        lambda rt, spec: agent_filter(rt, "root", spec, [1]),
        lambda rt, spec: agent_fixed_point(rt, "root", spec, "yes"),
    ],
)
def test_a_combinator_does_not_build_on_cut_replies(combine):
    with (
        ModelServer(lambda request: say("yes").stopping("length")) as server,
        start(server.llm()) as rt,
        pytest.raises(AgentFailed, match="max_tokens"),
    ):
        combine(rt, lambda item: AgentSpec("Work."))


@pytest.mark.parametrize(
    ("provider", "reason"),
    [
        ("anthropic", "refusal"),
        ("openai", "content_filter"),
        *(
            ("google", one)
            for one in ("refusal", "SAFETY", "content_filter: RECITATION", "PROHIBITED_CONTENT")
        ),
    ],
)
def test_a_filtered_reply_is_a_named_failure_and_its_calls_do_not_run(provider, reason):
    answer = calls(call("kit__note", text="x"), text="Part of an ans").stopping(reason)
    error, requests, rt = run([answer], provider, toolkits=["kit"])
    assert error.code == "refusal" and (provider == "anthropic" or reason in str(error))
    assert not logged(rt, ToolStarted)


@pytest.mark.parametrize(
    ("provider", "reason"),
    [
        ("anthropic", "schema_enforcement_failed"),
        ("anthropic", "server_timeout"),
        ("openai", "reasoning_deadline_exceeded"),
        ("google", "function_call_filter: MALFORMED_FUNCTION_CALL"),
        ("google", "SOMETHING_NEW"),
    ],
)
def test_an_unknown_ending_is_asked_again_and_then_named(provider, reason):
    odd = calls(call("kit__note", text="x"), text="Part of an ans").stopping(reason)
    answer, requests, rt = run([odd, "Whole."], provider, toolkits=["kit"])
    assert answer == "Whole." and reason in requests[1].last_user and not logged(rt, ToolStarted)
    error, _, _ = run([odd] * 3, provider, toolkits=["kit"])
    assert error.code == "malformed" and reason in str(error)


def test_a_stream_with_no_finish_reason_is_no_answer():
    partial = raw_frames({"choices": [{"delta": {"content": "Part of an ans"}}]}, "data: [DONE]\n\n")
    assert run([partial, "Whole."])[0] == "Whole."
    assert run([partial] * 3)[0].code == "malformed"


def test_a_count_on_every_chunk_does_not_show_that_a_stream_is_whole():
    chunks = (
        {"choices": [{"delta": {"content": text}}], "usage": {"prompt_tokens": 500, "completion_tokens": n}}
        for n, text in enumerate(["Part of ", "an ans"], 1)
    )
    assert run([raw_frames(*chunks, "data: [DONE]\n\n"), "Whole."], "google")[0] == "Whole."


def test_a_reply_whose_call_went_missing_is_no_answer():
    assert run([say("Let me look.").stopping("tool_calls"), "Whole."])[0] == "Whole."


def test_commentary_is_no_part_of_the_answer():
    def message(phase, text):
        content = [{"type": "output_text", "text": text}]
        return {"type": "message", "role": "assistant", "phase": phase, "content": content}

    guess = message("commentary", "My first guess is 12")
    assert run([raw_items(guess, message("final_answer", "42"))], "openai")[0] == "42"
    assert run([raw_items(guess), "42"], "openai")[0] == "42"


@pytest.mark.parametrize("blank", ["", " \n", "<think>Only this.</think>"])
def test_an_empty_answer_is_asked_for_and_then_named(blank):
    assert run([blank, "Here."])[0] == "Here."
    assert run([blank] * 3)[0].code == "empty"


def test_a_child_that_wrote_its_findings_beside_a_call_is_asked_for_them():
    def respond(request):
        if "boss" in request.system:
            spec = {"role_prompt": "Look.", "toolkits": ["kit"]}
            return request.results[0].json["result"] if request.steps else call("Call", spec=spec, body="Go")
        if "no text" in request.last_user:
            return "Two bugs."
        return "" if request.steps else calls(call("kit__note", text="x"), text="I found two bugs.")

    assert run(respond, toolkits=["kit"])[0] == "Two bugs."


def test_waiting_for_a_helper_is_not_the_result():
    def respond(request):
        if "boss" not in request.system:
            return "42"
        if not request.steps:
            return call("Spawn", role_prompt="Help.", initial_message="What is it?")
        return "It is 42." if "no text" in request.last_user else "I am waiting." if request.results else ""

    assert run(respond)[0] == "It is 42."


def test_nor_is_waiting_for_a_plain_note():
    answered = threading.Event()

    def respond(request):
        if "boss" not in request.system:
            return "Sent." if request.steps else call("Send", to="parent", body="42").after(answered)
        if "no text" in request.last_user:
            return "It is 42."
        script = [
            call("Spawn", role_prompt="Help."),
            call("Send", to="root/1", body="What is it?"),
            "Waiting.",
        ]
        return [*script, ""][request.steps]

    with ModelServer(respond) as server, start(server.llm()) as rt:
        assert ask(rt) == "Waiting."
        answered.set()
        assert rt.wait_settled(timeout_s=120) == "done"
    assert summary(rt.state, "it")["result"] == "It is 42."


@pytest.mark.parametrize(
    ("kind", "text", "value"),
    [
        ("array", "```json\n[2, 3]\n```\nThese are the primes below 5 [1].", None),
        ("array", "They are 2 and 3.\n[1] Euclid", None),
        ("array", '```json\n["a bug"]\n```\nI would have given [] for clean code.', None),
        ("array", "Found:\n```json\n[]\n```\nAll is well.", []),
        ("array", "The primes are [2, 3], I think.", [2, 3]),
        ("object", '{"safe": false}\nI would give {"safe": true} for clean code.', None),
        ("object", '{"safe": true}\nNo, it should be {"safe": false}.', {"safe": False}),
        ("boolean", "```json\ntrue\n```\nWait, that is wrong.\nfalse", False),
        ("integer", "```json\n41\n```\nI miscounted: it is 42.", None),
    ],
)
def test_a_value_amid_prose_counts_only_if_it_is_clearly_meant(kind, text, value):
    found, problem = conform(text, {"type": kind})
    assert (found, problem is None) == (value, value is not None)


@pytest.mark.parametrize(
    "text",
    [
        '```json\n{"safe": true}\n```\nOn reflection:\n```json\n{"safe": false}\n```',
        '```json\n{"safe": true}\n```\nCorrected: {"safe": false} (see [1])',
        'Perhaps {"safe": true}. No.</think>\n{"safe": false}',
    ],
)
def test_the_final_value_is_taken_and_not_a_draft(text):
    assert run([text], output_schema=SAFE)[0] == {"safe": False}


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("The user wants a word.\n</think>\n\nHello.", "Hello."),
        ("Thinking.</think>Hello.", "Hello."),
        ("The tag </think> closes it.", "The tag </think> closes it."),
        ("Strip `</think>`\nfirst.", "Strip `</think>`\nfirst."),
        ('{"tag": "a</think>b"}', '{"tag": "a</think>b"}'),
    ],
)
def test_reasoning_before_a_lone_closing_tag_is_not_the_answer(text, answer):
    assert run([text])[0] == answer


def test_a_model_that_thinks_apart_may_write_about_the_tag():
    text = "Step 1: back up.\nStep 2: split on the tag, </think>\nStep 3: keep the rest."
    assert run([text], "anthropic", {"model": "claude-sonnet-5-5"})[0] == text


WRITTEN = json.dumps({"name": "kit__note", "arguments": {"text": "x"}})


@pytest.mark.parametrize("provider", WIRES)
@pytest.mark.parametrize(
    "text",
    [
        WRITTEN,
        f"```json\n{WRITTEN}\n```",
        f"[{WRITTEN}]",
        f"I will.\n<tool_call>\n{WRITTEN}\n</tool_call>",
        '{"arguments": {"text": "x"}, "name": "kit__note"}',
    ],
)
def test_a_call_written_as_text_is_recognised(provider, text):
    answer, requests, _ = run([text, "Done."], provider, toolkits=["kit"])
    assert (answer, requests[1].results[0].text) == ("Done.", "noted x")


@pytest.mark.parametrize(
    "text",
    [
        f"I will call this: {WRITTEN}",
        f"Here it is:\n```json\n{WRITTEN}\n```\nThis will note it.",
        WRITTEN[:-1],
        f"<tool_call>{WRITTEN[:-9]}",
        "<tool_call>\n<function=kit__note>\n<parameter=text>\nx\n</parameter>\n</function>\n</tool_call>",
        "<tool_call>kit__note\n<arg_key>text</arg_key>\n<arg_value>x</arg_value>\n</tool_call>",
        '<function=kit__note>{"text": "x"}</function>',
        '[TOOL_CALLS]kit__note[ARGS]{"text": "x"}',
    ],
)
def test_what_may_not_be_a_call_is_not_run_and_the_model_is_shown_how(text):
    answer, requests, rt = run([text, "Done."], toolkits=["kit"])
    assert answer == "Done." and "written as text" in requests[1].last_user and not logged(rt, ToolStarted)


@pytest.mark.parametrize(
    "text",
    [
        f"A call:\n```example\n{WRITTEN}\n```",
        'Used: {"name": "Send", "uses": 3}. No more.',
        '{"name": "Ada", "arguments": {}}',
        "Llama writes `<function=Send>`, and Qwen puts <tool_call> before a name such as Send.",
        '{"name": "Send", "uses": 3}',
    ],
)
def test_json_that_is_no_call_is_an_answer(text):
    assert run([text], toolkits=["kit"])[0] == text


@pytest.mark.parametrize("number", ["123456789012345678901234567890", "3.14159265358979323846", "1e-400"])
def test_a_number_that_would_be_rounded_is_an_error(number):
    answer, requests, rt = run(
        [f'{{"n": {number}}}', f'{{"n": "{number}"}}'], output_schema={"type": "object"}
    )
    assert answer == {"n": number} and "as text" in requests[1].last_user
    function = f'{{"name": "Send", "arguments": {{"to": "@user", "body": {number}}}}}'
    as_object = f'{{"index": 0, "id": "c", "function": {function}}}'
    frame = (
        f'data: {{"choices": [{{"delta": {{"tool_calls": [{as_object}]}}, "finish_reason": "stop"}}]}}\n\n'
    )
    for use in (calls(("Send", f'{{"to": "@user", "body": {number}}}')), raw_frames(frame)):
        _, requests, _ = run([use, "Done."])
        assert "would have been changed" in requests[1].results[0].text


def chat(summaries):
    """A model that says whether it can still see the first task, and gives these summaries in turn."""

    def respond(request):
        if request.system.startswith("Summarise"):
            return next(summaries, "They chatted.")
        return "seen" if any("Never delete anything." in m.text for m in request.messages) else "lost"

    return respond


@pytest.mark.slow
@pytest.mark.parametrize("bad", ["", say("They cha").stopping("length")])
def test_a_bad_summary_is_asked_for_again_and_the_users_words_outlast_any(bad):
    with (
        ModelServer(chat(iter([bad, bad])), context_window=4000) as server,
        start(server.llm(), {"tools": []}) as rt,
    ):
        answers = [
            ask(rt, "Never delete anything."),
            *(ask(rt, f"{n} " + "chat " * 200) for n in range(40)),
        ]
    assert set(answers) == {"seen"} and len(logged(rt, Compacted)) > 3
    assert [event.discarded for event in logged(rt, CallFinished) if event.flaw] == [True, True]
    assert rt.state.conversations["root"].summary == "They chatted."
    assert_verifies(rt)


def test_with_no_good_summary_the_history_stays_and_the_failure_is_named():
    with (
        ModelServer(chat(iter([""] * 3)), context_window=4000) as server,
        start(server.llm(), {"tools": []}) as rt,
    ):
        with pytest.raises(AgentFailed, match="no usable summary"):
            for text in ("Never delete anything.", *["chat " * 200] * 20):
                ask(rt, text)
        assert not logged(rt, Compacted) and ask(rt, "Go on.") == "seen"


def test_user_words_that_no_window_holds_can_still_be_read():
    def respond(request):
        if request.tools and request.messages[-1].role == "tool":
            return request.results[0].text
        if request.last_user.endswith("Recall.") and request.tools:
            return call("ReadOutput", handle="@user")
        return "ok"

    with ModelServer(respond, context_window=4000) as server, start(server.llm(), {"tools": []}) as rt:
        for n in range(40):
            ask(rt, f"Fact {n}. " + "chat " * 150)
        shown = server.requests[-1].messages[0].text
        assert "Fact 0." in shown and "Fact 2." not in shown and 'handle="@user"' in shown
        assert "Fact 2." in ask(rt, "Recall.")


def test_a_child_keeps_its_task_through_a_compaction():
    def respond(request):
        if request.system.startswith("Summarise"):
            return "It took notes."
        if len(server.requests) < 30:
            return call("kit__note", text="word " * 150)
        return "seen" if any("Count the sheep." in m.text for m in request.messages) else "lost"

    with (
        ModelServer(respond, context_window=4000) as server,
        start(server.llm(), {"toolkits": ["kit"]}, toolkits={"kit": [note]}) as rt,
    ):
        worker = AgentSpec("Work.", toolkits=["kit"])
        assert agent_map(rt, "root", lambda item: worker, ["Count the sheep."]) == ["seen"]
    assert logged(rt, Compacted)


def test_a_long_task_reaches_a_worker_whole(server):
    task = "filler " * 5000 + "The deadline is 4 May. " + "filler " * 5000
    with start(server.llm()) as rt:
        agent_map(rt, "root", lambda item: AgentSpec("Work."), [task])
    assert task in server.requests[0].last_user
