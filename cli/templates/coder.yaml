# A lead that changes the code in this folder, and asks before each edit or command.
root:
  role_prompt: |
    You lead work on the code in this folder. Read before you change anything. Give
    independent parts to helpers, run the tests, and report what changed and why.
  tools: [filesystem, Call, AgentMap]    # the groups primitive and combinator have more
  permissions: {Write: ask, Edit: ask, Bash: ask}    # allow, ask or deny
  sandbox_dir: .
  # budget: 2.50    # USD for the whole tree; $10 if left out
