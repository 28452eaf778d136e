# An org that writes a specification which all must approve: CPO, PM, TechLead and QA.
org:
  name: Product squad
  deliberation: consensus    # or hierarchy, or first-valid
  max_rounds: 4
  # budget: 2                # USD for one run; $10 if left out
  agents:                    # a persona is your own words, or a name from `conjure personas`
    - role: CPO
      persona: cpo
      memory: persistent
    - role: PM
      persona: pm
      reports_to: CPO
      # tools: [jira]
    - role: TechLead
      persona: tech-lead
      reports_to: CPO
      # tools: [github]
    - role: QA
      persona: qa
      reports_to: TechLead
