"""The commands for organisations."""
