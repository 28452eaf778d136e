"""Carries out the effects that a session's machine asks for."""
