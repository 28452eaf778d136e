"""What agents may not read or change in their own workspace, and what keeps them to it.

Read in this order. `names` is the list, `policy` adds a session's own paths, and `rules` applies both to a
path. `survey` finds what they cover on the disk, which is all that the file tools need. For a command,
`guard` takes a survey, `mounts` covers what exists, and `sweep` deals with what is new afterwards.
"""
