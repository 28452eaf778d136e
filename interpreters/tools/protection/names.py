"""The list: what is protected wherever it lies in a workspace. Letter case never matters."""

import fnmatch
import os
import re
import unicodedata
from enum import Flag, auto

from conjure.interpreters.config.env_names import ENV_FILES, EXAMPLES
from conjure.interpreters.tools.protection import git
from conjure.interpreters.tools.protection.disk import is_real_folder, read_small


class Rule(Flag):
    """An agent may not change a path that has any of these."""

    NONE = 0
    OBEYED = auto()  # a program acts on it, so a command may not leave a new one behind
    HIDDEN = auto()  # it may not be read either
    GIT_CONFIG = auto()  # git needs it, so the shell gets a copy without credentials
    UNLISTED = auto()  # a folder that we cannot look into
    STORE = auto()  # `sandbox.unprotect` does not apply


PRIVATE = Rule.OBEYED | Rule.HIDDEN
GIT_CONFIG = PRIVATE | Rule.GIT_CONFIG
STORE = PRIVATE | Rule.STORE
BLOCKED = ".blocked"  # ends the name of what was moved aside

KEY_FILES = (
    *("*.key", "*.p12", "*.pfx", "*.jks", "*.keystore", "*.ppk", "*.kdbx", "*.tfstate", "*.tfstate.backup"),
    *("id_rsa", "id_dsa", "id_ecdsa", "id_ed25519", ".netrc", "_netrc", ".npmrc", ".pypirc", ".pgpass"),
    *(".htpasswd", ".git-credentials", "credentials", "credentials.json", ".credentials.json"),
    *("secrets.json", "secrets.y*ml", "secrets.toml", "service-account*.json", "client_secret*.json"),
    "credentials.toml",
)
# Ordinary files go by these names too, so `_holds_credentials` looks closer.
POSSIBLE_KEY_FILES = (
    *("*.pem", "id_rsa?*", "id_dsa?*", "id_ecdsa?*", "id_ed25519?*"),
    *("auth.json", "config.json", "control.json", "npmrc", "pip.conf", ".condarc"),
)
PRIVATE_NAMES = (".ssh", ".aws", ".gnupg", ".kube", ".conjure", ".gitconfig")
OBEYED_NAMES = (
    *("conjure.yaml", "conjure.yml", ".mcp.json", ".toolbase"),
    *(".gitmodules", ".husky", ".pre-commit-config.yaml"),
    *(".profile", ".bashrc", ".bash_profile", ".bash_login", ".bash_logout", ".bash_aliases"),
    *(".zshrc", ".zshenv", ".zprofile", ".zlogin", ".zlogout"),
    *(".vscode", ".idea", ".claude", ".claude.json", ".codex", ".cursor"),
)
GIT_NAMES = (".git", "config", "config.worktree", "commondir", "hooks")
TRANSLATION_FOLDERS = frozenset({"locale", "locales", "i18n", "l10n", "lang", "messages", "translations"})


def _any_of(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(map(fnmatch.translate, patterns)))


_ENV, _EXAMPLE, _SECRET = _any_of(*ENV_FILES), _any_of(*EXAMPLES), _any_of(*ENV_FILES, *KEY_FILES)
# What the user saved while a command ran is moved aside too, and is no less secret for it.
_MOVED_ASIDE = tuple(f"{name}*{BLOCKED}" for name in (*PRIVATE_NAMES, "*.env", "config"))
_LOGIN = re.compile(rb"(?i)://[^/\s]+@|/t/|_auth|password")  # conda puts a token after /t/
_MOVED = _any_of(*_MOVED_ASIDE)
_LISTED = _any_of(
    f"*{BLOCKED}", *ENV_FILES, *KEY_FILES, *POSSIBLE_KEY_FILES, *PRIVATE_NAMES, *OBEYED_NAMES, *GIT_NAMES
)


def fold(text: str) -> str:
    """Names as the default file system of macOS compares them."""
    return text.lower() if text.isascii() else unicodedata.normalize("NFC", text).casefold()


def is_listed(name: str) -> bool:
    """A quick test of a folded name, which everything that `rule_by_name` protects passes."""
    return _LISTED.match(name) is not None


def is_env_file(name: str) -> bool:
    """Examples too."""
    return _ENV.match(fold(name)) is not None


def rule_by_name(path: str, *, is_parent: bool = False) -> Rule:
    """For the last name of a path, which need not exist. A parent is taken to be a folder."""
    folder, _, name = path.rpartition("/")
    if not is_listed(name := fold(name)):
        return Rule.NONE
    if name in PRIVATE_NAMES:
        return PRIVATE
    if _MOVED.match(name):
        return Rule.HIDDEN
    if name in OBEYED_NAMES:
        return Rule.OBEYED
    if name == ".git":  # as a file or a link, it says where the git directory is
        return Rule.NONE if is_real_folder(path) else Rule.OBEYED
    if name in GIT_NAMES:
        rule = GIT_CONFIG if name.startswith("config") else Rule.OBEYED
        return rule if git.is_git_dir(folder) else Rule.NONE
    if is_parent or _EXAMPLE.match(name) or os.path.isdir(path):  # a virtualenv is often called .env
        return Rule.NONE
    return Rule.HIDDEN if _SECRET.match(name) or _holds_credentials(path, name) else Rule.NONE


def _holds_credentials(path: str, name: str) -> bool:
    nearest = fold(path).split("/")[-4:-1]
    if name == "auth.json":
        return TRANSLATION_FOLDERS.isdisjoint(nearest)
    if name == "config.json":
        return nearest[-1] == ".docker"
    if (data := read_small(path)) is None:
        return os.path.exists(path)
    if name == "control.json":  # that of a live session in another store
        return b'"token"' in data
    if name in ("npmrc", "pip.conf", ".condarc"):
        return _LOGIN.search(data) is not None
    return b"PRIVATE KEY" in data or (name.endswith(".pem") and b"-----BEGIN" not in data)
