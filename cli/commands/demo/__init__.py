"""`conjure demo`: a whole session, with Python functions in the place of models."""
