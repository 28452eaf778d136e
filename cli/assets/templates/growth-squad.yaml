# An org that plans and measures growth experiments: CMO, Growth, Designer and Analyst.
org:
  name: Growth squad
  deliberation: hierarchy    # or consensus, or first-valid
  # budget: 2                # USD for one run; $10 if left out
  agents:                    # a persona is your own words, or a name from `conjure personas`
    - role: CMO
      persona: cmo
      memory: persistent
      # tools: [slack]
    - role: Growth
      persona: growth
      reports_to: CMO
      memory: persistent
    - role: Designer
      persona: designer
      reports_to: CMO
    - role: Analyst
      persona: analyst
      reports_to: CMO
      # tools: [browserbase]
