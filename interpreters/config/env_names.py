"""Which files hold variables, and which only show how to write them. Patterns are for lower-case names."""

ENV_FILES = (".env", ".env.*", "*.env", ".envrc", ".envrc.*", ".env-*", ".env~", "#.env*#")
EXAMPLES = (
    *("*[.-]example", "*[.-]sample", "*.template", "*.dist"),
    *("example.env", "sample.env", "template.env"),
)
