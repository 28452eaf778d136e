# An org that takes a brief to a campaign: CD, Copywriter, Art Director and PM.
org:
  name: Creative agency
  deliberation: hierarchy    # or consensus, or first-valid
  # budget: 2                # USD for one run; $10 if left out
  agents:                    # a persona is your own words, or a name from `conjure personas`
    - role: CD
      persona: creative-director
      memory: persistent
    - role: Copywriter
      persona: copywriter
      reports_to: CD
    - role: Art Director
      persona: art-director
      reports_to: CD
    - role: PM
      persona: You keep the campaign on time and on budget. List each deliverable with its owner, date and approval.
      reports_to: CD
      # tools: [notion]
