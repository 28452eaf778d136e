"""The combinators, each written once. Python and models' tools drive the same generators."""
