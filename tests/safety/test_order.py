"""Effects keep their order, and no update is lost."""

# ruff: noqa: F811

import threading

import pytest

from conjure import AgentSpec, tool
from tests.safety.project import ALLOW, edit, place, project, read, write  # noqa: F401
from tests.tools.sessions import WAIT, asked, do, last_results, logged, order, waiting


def most_at_once(rt):
    running = most = 0
    for event in rt.events():
        running += {"tool_started": 1, "tool_finished": -1}.get(event.wire, 0)
        most = max(most, running)
    return most


@pytest.mark.slow
def test_the_changes_of_one_reply_happen_in_its_order(project):
    rt = project.start({"permissions": ALLOW | {"Bash": "allow"}}, runtime={"unconfined_shell": True})
    steps = [step for n in range(20) for step in (write("a", str(n)), read("a"))]
    steps += [("Bash", {"command": f"echo -n {word} >> a"}) for word in "xy"]
    results = do(rt, [*steps, edit("a", "y", "z"), read("a")])
    assert results[1:40:2] == [str(n) for n in range(20)] and results[-1] == "19xz"
    assert most_at_once(rt) == 1


def test_a_helper_sees_what_came_before_its_call_and_is_seen_after_it(project):
    task = order(read("brief"), write("report", "Done."))
    steps = [
        write("brief", "Do it."),
        ("Call", {"spec": {"role_prompt": "helper"}, "body": task}),
        read("report"),
    ]
    _, reply, report = do(project.start({"permissions": ALLOW}), steps)
    assert "Do it." in reply and report == "Done."


def test_reads_run_together(project):
    barrier = threading.Barrier(3)

    @tool(read_only=True)
    def look(key: int):
        return barrier.wait(WAIT) >= 0

    rt = project.start({"toolkits": ["py"]}, toolkits={"py": [look]})
    assert do(rt, [("py__look", {"key": key}) for key in range(3)]) == ["true"] * 3


def test_calls_to_helpers_run_together(project):
    barrier = threading.Barrier(2)
    rt = project.start({"toolkits": ["py"]}, toolkits={"py": [tool(name="meet")(lambda: barrier.wait(WAIT))]})
    helper = {"spec": {"role_prompt": "helper", "toolkits": ["py"]}, "body": order(("py__meet", {}))}
    assert not any("Error" in result for result in do(rt, [("Call", helper)] * 2)) and not barrier.broken


def test_a_toolkit_s_changes_keep_their_order_even_if_idempotent(project):
    table = {}

    @tool(idempotent=True)
    def put(key: str, value: int):
        table[key] = value

    @tool(idempotent=True)
    def get(key: str):
        return table[key]

    rt = project.start({"toolkits": ["py"]}, toolkits={"py": [put, get]})
    steps = [*(("py__put", {"key": "k", "value": n}) for n in range(3)), ("py__get", {"key": "k"})]
    assert do(rt, steps)[-1] == "2" and most_at_once(rt) == 1


def test_all_are_asked_about_at_once_and_run_in_order_whatever_is_answered_first(project):
    rt = project.start()
    first, second = asked(rt, [write("a", "1"), write("a", "2"), read("a")])
    rt.approve(second)
    assert waiting(rt) == [first] and not logged(rt, "tool_started")
    (rt := project.resume(rt)).approve(first)
    assert last_results(rt)[2] == "2"


@pytest.fixture
def pair(project):
    (project.work / "list").write_text("a\n")
    rt = project.start({"permissions": ALLOW})
    return rt, rt.spawn("root", AgentSpec("one")), rt.spawn("root", AgentSpec("two"))


def test_the_second_of_two_writers_is_told_even_after_a_resume(project, pair):
    rt, one, two = pair
    do(rt, read("list"), to=two)
    do(rt, read("list"), write("list", "a\nb\n"), to=one)
    rt = project.resume(rt)
    assert "has changed since" in do(rt, write("./list", "a\nc\n"), to=two)[0]
    assert "has changed since" in do(rt, edit("list", "a", "A"), write("list", "A\nc\n"), to=two)[1]
    assert do(rt, read("list"), write("list", "A\nb\nc\n"), to=two)[0] == "A\nb\n"
    assert (project.work / "list").read_text() == "A\nb\nc\n"


def test_the_user_s_edit_and_another_agent_s_new_file_are_not_overwritten(project, pair):
    rt, one, two = pair
    do(rt, read("list"), write("new", "one's"), to=one)
    (project.work / "list").write_text("the user's")
    assert "has changed since" in do(rt, write("list", "x"), to=one)[0]
    assert "written by another agent" in do(rt, write("new", "two's"), to=two)[0]
    assert [(project.work / name).read_text() for name in ("list", "new")] == ["the user's", "one's"]


def test_an_agent_s_own_changes_are_no_conflict(pair):
    steps = [read("list"), edit("list", "a", "b"), write("list", "c"), write("list", "d"), read("list")]
    assert do(pair[0], *steps)[-1] == "d" and not logged(pair[0], "noted")


def test_a_file_that_is_replaced_unread_is_kept_and_the_user_is_told(pair):
    rt = pair[0]
    assert "that you had not read" in do(rt, write("list", "x"))[0]
    (warning,) = logged(rt, "noted")
    assert (rt.session_dir / warning.data.split()[-1].removesuffix(".")).read_text() == "a\n"


@pytest.mark.parametrize("name", ["notes.txt", "data/notes.txt"])
@pytest.mark.parametrize("by_edit", [False, True])
def test_an_ignored_file_is_kept_before_its_first_change_since_undo_cannot_restore_it(project, name, by_edit):
    (project.work / ".gitignore").write_text("/notes.txt\ndata/\n*.log\n")
    (project.work / "data").mkdir()
    for one in (name, "recorded.txt"):
        (project.work / one).write_bytes(b"mine\r\n")
    rt = project.start({"permissions": ALLOW})
    first = edit(name, "mine", "x") if by_edit else write(name, "x")
    others = [write("a.log", "1"), write("a.log", "2"), edit("recorded.txt", "mine", "x")]
    do(rt, read(name), first, edit(name, "x", "y"), *others)
    (warning,) = logged(rt, "noted")
    assert f"changed {name}, which undo does not cover" in warning.data
    assert (rt.session_dir / warning.data.split()[-1].removesuffix(".")).read_bytes() == b"mine\r\n"


@pytest.mark.parametrize(
    "steps",
    [([read("list"), write("list", "x")],), (("Read", {"path": "list", "limit": 1}), write("list", "x"))],
)
def test_a_read_that_cannot_have_shown_the_change_does_not_unlock_a_write(project, pair, steps):
    do(pair[0], read("list"))
    (project.work / "list").write_text("a\nb\n")
    assert "has changed since" in do(pair[0], *steps)[1]
