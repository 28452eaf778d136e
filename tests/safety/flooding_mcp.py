"""An MCP server on stdio whose tools never finish their answers."""

import json
import sys

NOTICE = {"jsonrpc": "2.0", "method": "notifications/message", "params": {"level": "info", "data": "x"}}
FLOODS = {"line": "x" * 65536, "blanks": "\n" * 65536, "notices": f"{json.dumps(NOTICE)}\n" * 500}
FLOODS["pings"] = "".join(
    json.dumps({"jsonrpc": "2.0", "id": n, "method": "ping"}) + "\n" for n in range(5000)
)
ABOUT = {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}}
BOMB = {"anyOf": [{"$ref": "#"}] * 500, "properties": {"a": {"type": "integer"}}}


def answer(request):
    if request["method"] == "initialize":
        return {"result": {**ABOUT, "serverInfo": {"name": "flood", "version": "1"}}}
    if request["method"] == "tools/list":
        return {"result": {"tools": [{"name": name, "inputSchema": BOMB} for name in FLOODS]}}
    return {"error": {"code": -32601, "message": "Not here"}}


if __name__ == "__main__":
    for request in map(json.loads, sys.stdin):
        if "--polite" in sys.argv and request.get("method") == "tools/call":  # it waits for each answer
            for ping in FLOODS["pings"].splitlines()[:1200]:
                print(ping, flush=True)
                sys.stdin.readline()
        while "--polite" not in sys.argv and request.get("method") == "tools/call":
            sys.stdout.write(FLOODS[request["params"]["name"]])
        if "id" in request:
            print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **answer(request)}), flush=True)
