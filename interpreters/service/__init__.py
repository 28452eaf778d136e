"""Many sessions in one process, and in several processes on one database."""
