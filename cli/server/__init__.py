"""The control API, through which every other process watches and steers a session."""
