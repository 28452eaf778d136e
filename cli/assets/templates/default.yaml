# One agent that reads this folder and splits the work among helpers.
root:
  role_prompt: |
    Use AgentMap when the user asks for agents or helpers, or the work is large.
    Read the files before you answer about this project. Never guess what a file says.
  # Each tool is paid for on every call. Add the groups primitive and combinator for
  # mail between agents, races, critics and the rest.
  tools: [Read, Glob, Grep, Call, AgentMap]
  sandbox_dir: .
  # budget: 2.50    # USD for the whole tree; $10 if left out
