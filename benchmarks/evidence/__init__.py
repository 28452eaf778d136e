"""Topologies and routing on real local models. docs/evidence.md has the design and the results."""
