"""`conjure benchmark`: every arm on every task, each trial and each check as a session of its own."""
