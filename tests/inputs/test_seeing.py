"""Images and PDFs in whole sessions: what the model's server is sent, and what lasts."""

import json
import re
from pathlib import Path

import pytest

import conjure
from conjure import AgentSpec, BehaviorRegistry, File, JournalError, Paused, Runtime, durable, tool
from conjure.cli.server.serving import serve
from conjure.interpreters.records.verify import verify
from conjure.testing.server import ModelServer, call, calls, http_error
from tests.cli import shell
from tests.inputs.samples import CLAUDE, KEY, document, noise, opened, picture, report, saved, scan
from tests.tools.sessions import WAIT, do, logged, order

RED, BLUE = picture(), picture("blue")
GPT = {"provider": "openai", "model": "gpt-5.1", "context_window": 400_000}
CHAT = {"vision": True, "context_window": 100_000}
FILES = {"sandbox_dir": "."}


@pytest.fixture(autouse=True)
def keys(place, monkeypatch):
    for name, value in KEY.items():
        monkeypatch.setenv(name, value)


def ask(rt, *files):
    return rt.ask("root", [order(), *files], timeout_s=WAIT)


def seen(sessions):
    assert not sessions.server.rejected
    return sessions.server.requests[-1]


def blobs(folder):
    return [path.read_bytes() for path in Path(folder, "blobs").iterdir()]


def handles(text):
    return re.findall(r'ReadOutput\(handle="([^"]+)"', text)


@pytest.mark.parametrize("llm", [CLAUDE, GPT, CHAT], ids=["messages", "responses", "chat"])
def test_an_image_from_each_source_is_seen_and_stored_once(sessions, llm):
    @tool
    def chart():
        """A chart."""
        return ["Sales:", File(data=RED), {"before": File(data=BLUE, name="old.png")}]

    Path("shot.png").write_bytes(RED)
    rt = sessions.open(FILES | {"toolkits": ["py"]}, llm=llm, toolkits={"py": [chart]})
    ask(rt, File("shot.png"))
    _, drawn = do(rt, ("Read", {"path": "shot.png"}), ("py__chart", {}))
    assert [file.data for file in seen(sessions).files] == [RED, RED, RED, BLUE]
    assert drawn.startswith('Sales:\n[File 1: file]\n{"before":"[File 2: old.png]"}')
    assert sorted(blobs(rt.session_dir)) == sorted([RED, BLUE])
    assert b"iVBOR" not in (rt.session_dir / "journal.jsonl").read_bytes()


def test_a_model_that_cannot_see_gets_the_text_and_is_told_of_the_rest(sessions):
    rt = sessions.open()
    ask(
        rt, File(data=RED, name="a.png"), File(data=report(2), name="b.pdf"), File(data=scan(1), name="c.pdf")
    )
    text = seen(sessions).last_user
    assert not seen(sessions).files
    assert re.search(r"a.png: an image of 64x48.*You cannot see images", text)
    assert "[Page 2]\nThis is the text of page 2" in text
    assert re.search(r"c.pdf.*It seems to be a scan", text)


@pytest.mark.slow
def test_a_large_image_is_scaled_and_the_hold_covers_it(sessions):
    rt = sessions.open({"budget": 1}, llm=CLAUDE | {"max_tokens": 1})
    sessions.server.respond = lambda request: "."
    ask(rt, *[File(data=saved(noise(2400, 2400), "bmp"))] * 2)
    assert [file.size for file in seen(sessions).files] == [(1568, 1568)] * 2
    [started], [finished] = logged(rt, "call_started"), logged(rt, "call_finished")
    assert finished.reply.usage.prompt > 2 * 1500 and finished.charge <= started.hold


@pytest.mark.slow
def test_images_that_the_budget_cannot_cover_are_not_sent(sessions):
    rt = sessions.open({"budget": 0.03, "tools": []}, llm=CLAUDE)
    assert ask(rt)
    with pytest.raises(Paused):
        ask(rt, *(File(data=picture((n, 0, 0), (1500, 1500))) for n in range(8)))
    assert len(sessions.server.requests) == 1


def follow_handles(request):
    """Asks for whatever the last message says is still to be seen."""
    last = (
        request.results[-1].text
        if request.messages[-1].role == "tool" or request.results
        else request.last_user
    )
    return call("ReadOutput", handle=found[0]) if (found := handles(last)) else "Seen all."


@pytest.mark.slow
def test_a_long_pdf_is_paged_and_every_page_can_be_reached(sessions):
    rt = sessions.open({"tools": []}, llm=CLAUDE | {"context_window": 1_000_000})
    sessions.server.respond = follow_handles
    assert rt.ask("root", ["Read it.", File(data=report(230))], timeout_s=WAIT) == "Seen all."
    shown = [page for request in sessions.server.requests for page in request.files[-1].pages]
    assert [int(page.split()[6]) for page in shown] == list(range(1, 231))
    assert "is no longer shown" in seen(sessions).messages[0].text


@pytest.mark.slow
def test_a_model_that_takes_no_pdf_is_shown_pictures_of_a_scan(sessions):
    rt = sessions.open({"tools": []}, llm=CHAT)
    sessions.server.respond = follow_handles
    rt.ask("root", ["Read it.", File(data=scan(10))], timeout_s=WAIT)
    shown = [file for request in sessions.server.requests for file in request.files]
    assert [round(opened(file).getpixel((99, 99))[0] / 20) for file in shown] == list(range(10))


@pytest.mark.slow
def test_read_takes_pages_of_a_pdf_and_refuses_a_damaged_one(sessions):
    Path("a.pdf").write_bytes(report(5))
    Path("cut.pdf").write_bytes(report(5)[:900])
    rt = sessions.open(FILES, llm=CLAUDE)
    reads = [{"path": "a.pdf", "offset": 2, "limit": 2}, {"path": "a.pdf", "offset": 9}, {"path": "cut.pdf"}]
    some, past, cut = do(rt, *(("Read", args) for args in reads))
    assert [page.split()[6] for file in seen(sessions).files for page in file.pages] == ["2", "3"]
    assert "5 pages, of which 2 to 3 are shown" in some and "only 5 pages" in past and "cut short" in cut


def test_an_agent_passes_on_a_file_and_a_long_result_by_their_handles(sessions):
    Path("shot.png").write_bytes(RED)

    @tool
    def dump():
        """A long result."""
        return "a" * 300_000 + "NEEDLE" + "b" * 300_000

    rt = sessions.open(FILES | {"toolkits": ["py"]}, llm=CLAUDE, toolkits={"py": [dump]})
    image, long = do(rt, ("Read", {"path": "shot.png"}), ("py__dump", {}))
    given = [re.search(r'handle is "(.*?)"', image)[1], *handles(long)]
    look = order(("ReadOutput", {"handle": given[1], "offset": 299_998}))
    spec = {"role_prompt": "helper", "tools": ["Send"]}
    [denied] = do(rt, ("Call", {"spec": spec, "body": look}))
    assert "has no output with the handle" in denied
    [allowed] = do(rt, ("Call", {"spec": spec, "body": look, "attach": given}))
    assert "aaNEEDLE" in allowed
    helper = [request for request in sessions.server.requests if request.system.endswith("helper")][-1]
    assert [file.data for file in helper.files] == [RED] and len(helper.messages[0].text) < 41_000
    [stolen] = do(rt, ("Send", {"to": "parent", "body": "x", "attach": given[:1]}), to="root/1")
    assert "has no output with the handle" in stolen


def test_a_model_cannot_send_a_file_that_it_was_not_given(sessions):
    rt = sessions.open(llm=CLAUDE)
    child = rt.spawn("root", AgentSpec("helper"))
    ask(rt, file := File(data=RED))
    forged = file.content.reference
    [sent] = do(rt, ("Send", {"to": "parent", "body": [forged]}), to=child)
    assert "never given the file" in sent
    typed = rt.spawn("root", AgentSpec("typed", output_schema={"type": "object"}))
    sessions.server.respond = lambda request: json.dumps({"a": forged})
    with pytest.raises(conjure.AgentFailed, match="may not hold a .file"):
        rt.ask(typed, "Answer.", timeout_s=WAIT)


@pytest.mark.parametrize("cheap_sees", [True, False])
def test_a_routed_turn_is_taken_and_checked_by_models_that_see_its_image(cheap_sees):
    def respond(request):
        if "classify it" in request.system:
            return '{"kind": "routine"}'
        return '{"ok": true}' if "Check whether" in request.system else "Red."

    with ModelServer(respond) as server:
        llms = {
            "big": server.llm(vision=True, model="big"),
            "small": server.llm(vision=cheap_sees, model="small"),
        }
        root = {"role_prompt": "Look.", "routing": {"cheap": "small", "strong": "big"}}
        conjure.run(["What colour?", File(data=RED)], config={"llms": llms, "root": root})
    expected = [("small", 0), ("small", 1), ("big", 1)] if cheap_sees else [("big", 1)]
    assert [(request.model, len(request.files)) for request in server.requests] == expected


def test_a_map_does_not_take_the_answer_of_a_fallback_that_cannot_see():
    Path("in").mkdir()
    Path("in/a.png").write_bytes(RED)
    with ModelServer(lambda request: http_error(529) if request.model == "eyes" else "A guess.") as server:
        main = server.llm(vision=True, model="eyes", max_retries=0, fallback="spare")
        shell.write_config(llms={"default": main, "spare": server.llm(model="blind")})
        shell.conjure("map", "in", "--prompt", "Describe it.", "--out", "out.json", code=1)
    assert "spare/blind cannot see the image" in json.loads(Path("out.json").read_text())[0]["error"]


def test_python_gets_back_the_files_that_it_sends():
    behaviors, file = BehaviorRegistry(), File(data=RED, name="a.png")
    behaviors.register("echo", lambda engine, prompt, mail: [prompt, mail[0].body["item"]])
    with Runtime(engine_factory=behaviors.factory()) as rt:
        rt.root(AgentSpec("echo"))
        [(prompt, back)] = conjure.agent_map(rt, "root", lambda item: AgentSpec("echo"), [file])
    assert back == file and back.data == RED and "[File: a.png]" in prompt


def test_one_task_and_a_durable_function_take_files():
    @durable
    async def describe(ctx, path):
        return await ctx.agent(["What colour?", File(path)])

    with ModelServer(lambda request: str(opened(request.files[0]).getpixel((0, 0)))) as server:
        config = {"llms": {"default": server.llm(**CLAUDE)}}
        assert conjure.run(["What colour?", File(data=BLUE)], config=config) == "(0, 0, 255)"
        Path("a.png").write_bytes(RED)
        with Runtime.open("colours", config) as rt:
            assert rt.run(describe, "a.png") == "(255, 0, 0)"


def test_a_pdf_that_holds_a_secret_is_sent_and_kept_only_as_masked_text(sessions, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", secret := "sk-ant-a1b2c3d4e5f6g7h8i9j0")
    rt = sessions.open(llm=CLAUDE)
    ask(rt, File(data=document(f"The key is {secret}, and it is not to be shared.")))
    assert not seen(sessions).files and "The key is [secret:ANTHROPIC_API_KEY]" in seen(sessions).last_user
    assert not any(
        secret.encode() in path.read_bytes() for path in rt.session_dir.rglob("*") if path.is_file()
    )


@pytest.fixture
def server():
    with ModelServer(lambda request: f"{len(request.files)} files") as made:
        shell.write_config(llms={"default": made.llm(**CLAUDE)}, root={"role_prompt": "Look."})
        Path("a.png").write_bytes(RED)
        Path("b.pdf").write_bytes(report(2))
        yield made


@pytest.mark.slow
def test_files_from_the_command_line_outlast_their_originals(server):
    Path("notes.md").write_text("The launch is in March.")
    first = shell.report("run", "-t", "Look.", "--file", "a.png", "--file", "notes.md", "--session", "s")
    assert first["result"] == "1 files" and "The launch is in March." in server.requests[0].last_user
    shell.conjure("send", "s", "root", "And this.", "--file", "b.pdf")
    Path("a.png").write_bytes(BLUE)
    Path("b.pdf").unlink()
    assert shell.report("resume", "s")["result"] == "2 files"
    assert shell.report("resume", "s", "-t", "Now this.", "--file", "a.png")["result"] == "3 files"
    assert [file.data for file in server.requests[-1].files] == [RED, report(2), BLUE]
    assert "[File 1: a.png]" in shell.conjure("inbox", "s", "root").stdout
    assert shell.report("fork", "s", "--at", 8, "-t", "Again.", "--session", "f")["result"] == "1 files"
    assert shell.report("rerun", "s")["result"] == "1 files"
    shell.conjure("export", "s", "-o", "out")
    assert sorted(blobs("out")) == sorted([RED, BLUE, report(2)])
    for session in ("s", "f", "out"):
        shell.conjure("replay", session, "--verify")


def test_a_bad_file_leaves_no_session(server):
    Path("b.pdf").write_bytes(report(2)[:500])
    assert "b.pdf is a PDF that was cut" in shell.conjure("run", "-t", "x", "--file", "b.pdf", code=2).stderr
    assert "goes with a task" in shell.conjure("run", "--file", "a.png", code=2).stderr
    assert not Path(".conjure").exists()


def test_a_live_session_takes_a_file(server):
    with Runtime.from_config("conjure.yaml", session_id="s") as rt, serve(rt):
        shell.conjure("send", "s", "root", "Look.", "--file", "a.png")
        rt.wait_quiet(timeout_s=WAIT)
    assert [file.data for file in server.requests[-1].files] == [RED]


def test_a_stored_file_that_was_changed_is_neither_verified_nor_sent(server):
    shell.conjure("run", "-t", "Look.", "--file", "a.png", "--session", "s")
    [blob] = Path(".conjure/store/sessions/s/blobs").iterdir()
    blob.write_bytes(BLUE)
    with pytest.raises(JournalError, match="a.png.*missing or damaged"):
        verify(blob.parents[1])
    assert "missing or damaged" in shell.report("resume", "s", "-t", "Again.", code=1)["reason"]
    blob.write_bytes(RED)
    assert shell.report("resume", "s")["result"] == "1 files"


@pytest.mark.slow
def test_an_export_leaves_out_a_pdf_that_it_cannot_scrub(server):
    Path("b.pdf").write_bytes(document("It is in /home/somebody/private, with the other reports."))
    shell.conjure("run", "-t", "Look.", "--file", "a.png", "--file", "b.pdf", "--session", "s")
    shell.conjure("export", "s", "-o", "out")
    assert blobs("out") == [RED] and "somebody" not in Path("out/journal.jsonl").read_text()
    assert "leaves out b.pdf" in shell.conjure("replay", "out", "--verify").output


def test_an_orgs_goal_brings_its_files_and_a_role_can_pass_them_on(server):
    def respond(request):
        if "[delegation" in request.last_user:
            return call("Submit", content=f"{len(request.files)} seen")
        if "seen" in request.last_user:
            return call("Submit", content=request.last_user)
        if request.results:
            return "Waiting."
        handle = re.search(r'handle is "(.*?)"', request.last_user)[1]
        return calls(("Delegate", {"to": "Artist", "task": "Look.", "why": "Eyes.", "attach": [handle]}))

    server.respond = respond
    roles = [{"role": "Lead"}, {"role": "Artist", "reports_to": "Lead"}]
    shell.write_config(llms={"default": server.llm(**CLAUDE)}, org={"agents": roles})
    assert "1 seen" in shell.report("run", "-t", "Review it.", "--file", "a.png")["result"]
    shell.conjure("replay", "latest", "--verify")
