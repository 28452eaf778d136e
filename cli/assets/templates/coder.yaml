# A lead that changes the code in this folder, runs its tests, and merges its helpers' work.
root:
  role_prompt: |
    You lead work on the code in this folder. If a task names a file, call Read before you
    change it or answer. Give large, independent parts to isolated helpers. Check each one's
    Changes, then Merge it. At the end, run the tests if there are any, and report what changed.
  tools: [filesystem, Call, AgentRace]    # the groups primitive and combinator have more
  permissions:    # allow, ask or deny
    Write: ask
    Edit: ask
    Bash: ask
    "Bash(pytest *)": allow
    "Bash(python -m pytest *)": allow
    "Bash(npm test *)": allow
    "Bash(cargo test *)": allow
    "Bash(make test)": allow
    "Bash(git status *)": allow
    # "Network(pypi.org)": allow
  sandbox_dir: .
  # budget: 2.50    # USD for the whole tree; $10 if left out
