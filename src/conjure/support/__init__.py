"""A library beneath the kernel: errors and their wording, JSON values and schemas. It knows no session."""
