"""What a confined command sees and reaches besides its workspace.

`toolchains` finds the programs and `repository` git's files. `setup` remembers both for a session, and
`confinement` makes one command's mounts of them. `proxy` lets a command reach its domains. `git_shim` and
`listener` are scripts that run in the sandbox.
"""
