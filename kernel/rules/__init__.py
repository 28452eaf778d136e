"""Every rule, for the user, Python, models and programs alike.

A rule reads a Draft and emits events, each folded at once so that the next step sees it. It refuses by
raising, and then all that it emitted is rolled back. In reading order:

- `authority`: who holds what, and how it is granted and revoked
- `inheritance`: how it narrows from parent to child
- `agents`: spawning, termination and inspection
- `mail`: sending, requests and the reply rule
- `waits`: waiting, deadlines and wait cycles
- `turns`: a turn's start and end, and the limits on loops
- `calls`: a model call, its retries and its fallback
- `answers`: what counts as an answer
- `money`: budgets, and what is held for a call
- `charges`: what a call is charged
- `pauses`: stopping for a limit, and going on
- `tools`: permissions, approvals and tool results
- `reauthorization`: the user's changes to a live agent's authority
- `programs`: the scopes of combinators, deliberations and scripts
- `session`: settings, and recovery after a stop
"""
