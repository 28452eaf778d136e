"""The first word of a notification about a session."""

# To its owner. Each holds for a while, and is repeated for as long as it is true.
POSTED, WATCHED, STREAMED, WANTED = "posted", "watched", "streamed", "wanted"
# From its owner.
WROTE, TEXT = "wrote", "text"
