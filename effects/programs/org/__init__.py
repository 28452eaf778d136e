"""Organisations: roles on ordinary spawns and grants, and the programs by which they decide."""
