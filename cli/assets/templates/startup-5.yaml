# An org of five that turns an idea into a plan: CEO, CPO, TechLead, Designer and QA.
org:
  name: Startup
  deliberation: hierarchy    # or consensus, or first-valid
  # budget: 2                # USD for one run; $10 if left out
  agents:                    # a persona is your own words, or a name from `conjure personas`
    - role: CEO
      persona: ceo
      memory: persistent
    - role: CPO
      persona: cpo
      reports_to: CEO
      # tools: [notion, linear]
    - role: TechLead
      persona: tech-lead
      reports_to: CEO
      # tools: [github]
    - role: Designer
      persona: designer
      reports_to: CPO
    - role: QA
      persona: qa
      reports_to: TechLead
      # tools: [sentry]
