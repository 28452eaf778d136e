# A lead that changes the code in this folder, and asks before each edit or command.
root:
  role_prompt: |
    You lead work on the code in this folder. If a task names a file, call Read before you
    change it or answer. Give large, independent parts to helpers. When you have finished,
    run the tests if there are any, and report what changed.
  tools: [filesystem, Call, AgentMap]    # the groups primitive and combinator have more
  permissions: {Write: ask, Edit: ask, Bash: ask}    # allow, ask or deny
  sandbox_dir: .
  # budget: 2.50    # USD for the whole tree; $10 if left out
