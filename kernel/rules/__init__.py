"""Every rule, for the user, Python, models and programs alike.

A rule reads the state and emits events, each folded at once so that the next step sees it. It refuses by
raising, and then all that it emitted is rolled back. Its words are in `conjure.support.wording`.

Each module uses only those before it:

- `transaction`: what a rule can do
- `addresses`: who can reach whom
- `patterns`: permissions for some commands or domains
- `authority`: tools, toolkits and permissions
- `grants`: giving an address or a toolkit, and taking it back
- `inheritance`: how authority narrows from parent to child
- `placement`: which engine and model run an agent
- `answers`: what counts as an answer
- `results`: the one result of each tool call
- `mail`: delivery, and the reply rule
- `pauses`: stopping for a limit, and going on
- `attachments`: who may send a stored file
- `sending`: who may send and ask
- `waits`: waiting, deadlines and wait cycles
- `charges`: what a call is charged
- `money`: budgets, and what is held for a call
- `endings`: how a call, a turn, a program or an agent is ended, leaving nothing open
- `files`: the record of files, and isolated copies
- `tools`: using a tool, and approvals
- `programs`: the scope of a program
- `executions`: a script's or durable function's requests, and questions to the user
- `agents`: spawning and inspection
- `web`: the domains that a call may reach, and searches
- `turns`: a turn's start and end, and the limits on loops
- `withholding`: going on without what a provider refused
- `calls`: a model call, its retries and its fallback
- `engine_calls`: the calls that an outside engine makes within its turn
- `reauthorization`: the user's changes to a live agent's authority
- `session`: settings, and recovery after a stop
"""
