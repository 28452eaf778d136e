"""Combinators, orgs and workflows."""
