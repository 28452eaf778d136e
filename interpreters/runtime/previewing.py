"""What previews need of a session, be it live or only a folder."""

from pathlib import Path

from conjure.interpreters.executors.dispatch import Executors
from conjure.interpreters.runtime.opening import use_secrets
from conjure.interpreters.runtime.resuming import config_for_secrets
from conjure.interpreters.session.host import SessionHost
from conjure.interpreters.session.setup import Setup
from conjure.interpreters.store.folders import read_manifest
from conjure.interpreters.store.places import locate, original_of
from conjure.interpreters.tools.files import Files
from conjure.interpreters.tools.previews import Previews
from conjure.interpreters.tools.protection.policy import Protection
from conjure.interpreters.trees.lasting import fetch_workspace
from conjure.support.errors import ConjureError


def live_previews(host: SessionHost) -> Previews:
    assert isinstance(host.executor, Executors)
    with host.reading():  # under which the executors make their parts
        toolbox = host.executor.toolbox
    return Previews(host.setup, toolbox.protection, toolbox.files)


def stopped_previews(folder: Path) -> Previews:
    """It takes no lock, so another process may be running the session."""
    setup, manifest = Setup(folder.name, folder.resolve()), read_manifest(folder)
    if "archive" in manifest:  # which may not lead us to other folders
        return Previews(setup, Protection(), Files(), "this is an export")
    try:
        use_secrets(setup, config := config_for_secrets(folder, manifest))
        setup.root_folder = locate(folder, manifest).workspace
    except ConjureError as error:
        return Previews(setup, Protection(), Files(), str(error).rstrip("."))
    fetch_workspace(folder)
    setup.copied_from, setup.dry_run = original_of(folder, manifest), bool(manifest.get("dry_run"))
    return Previews(setup, Protection.of(config, setup.store_dir), Files())
