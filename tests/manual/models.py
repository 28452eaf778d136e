"""For each page, the model that plays its agents."""

import json
import re

from conjure.testing.server import call, say


def tutorial(request):
    asked, system = request.last_user, request.system
    if request.output_schema:
        return say({"about": "lid" if "lid" in asked else "delivery"})
    if counted := re.search(r"'lid': (\d+)", asked):
        return f"Mend the lid, which has {counted[1]} complaints."
    if "French" in system:
        return "La livraison a pris trois semaines."
    if "Answer questions" in system:
        return "The delivery took three weeks." if request.steps else call("Read", path="3.txt")
    if "Use AgentMap to have" in system:
        if request.steps:
            return "Fix the lid first: two of the three reviews say that it leaks."
        spec = {"role_prompt": "Read {item} and name its complaint."}
        return call("AgentMap", spec=spec, items=["1.txt", "2.txt", "3.txt"])
    if not request.steps:
        return call("Read", path=re.search(r"Read (\d.txt)", system)[1])
    return "The lid leaks." if "lid" in request.results[0].text else "The delivery was slow."


def code(request):
    steps = (
        call("Read", path="paging.py"),
        call("Edit", path="paging.py", old_string="items // size", new_string="-(-items // size)"),
        call("Bash", command="python3 -m unittest"),
    )
    if request.steps < len(steps):
        return steps[request.steps]
    assert "OK" in request.results[0].text, request.results[0].text
    return "pages() now rounds up, and the tests pass."


def table(request):
    return say({"urgent": "down" in request.last_user})


def service(request):
    if "Refund" in request.last_user:
        return "Done: the lamp is refunded." if request.results else call("shop__refund", item="a lamp")
    return (
        f"You ordered {json.loads(request.results[0].text)[0]}." if request.results else call("shop__orders")
    )


def org(request):
    text = "Our new kettle boils in a minute."
    if request.last_user.startswith("[proposal"):
        return call("Vote", approve=True, reason="It is short and true.")
    if "plain announcements" in request.system:
        return call("Submit", content=text, why="Speed is what buyers ask about.")
    if text in request.last_user:
        return call("Submit", content=text, name="announcement.md", why="The draft needs no change.")
    if request.turn_steps:
        return "I am waiting for the draft."
    return call(
        "Delegate", to="Writer", task="Draft one line on the kettle.", why="The Writer knows our tone."
    )


def explain(request):
    results = " ".join(message.text for message in request.messages if message.role == "tool")
    if "Have a helper" in request.system and not request.steps:
        return call("Call", spec={"role_prompt": "Find facts."}, body="Look in plan.md for the launch date.")
    if "Read news.md" in request.last_user and "April" not in results:
        return call("Read", path="news.md")
    if not results:
        return call("Read", path="plan.md")
    return "On 2 April." if "April" in results else "On 14 March."
