"""The record of files: every state of a workspace that the log names, as a tree of git objects.

To read it, use `exported.open_trees(folder)` and `reading`. To follow how it is made: `scanning` turns a
folder into a tree, `tracking` says in the log whose changes those were, `merging` combines trees, `writing`
puts one on the disk, and `copying` makes an isolated copy. Everything here blocks.
"""
