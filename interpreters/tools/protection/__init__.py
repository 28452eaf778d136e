"""What agents may not read or change in their own workspace, and what keeps them to it."""
