"""The child process of `provider: local`: fetches the model if need be, then serves it on loopback."""

import os
import re
import sys
import threading

HUB_NAME = re.compile(r"(?P<repo>\w[\w.-]*/[\w.-]+(?<!\.gguf))(?:/(?P<file>.+\.gguf)|:(?P<quant>[\w.-]+))?")
KEY_VARIABLE = "CONJURE_LOCAL_KEY"
LOADING, READY = "conjure: loading", "conjure: ready at "
DEFAULT_QUANT = "Q4_K_M"


def announce(line: str) -> None:
    """In one write, which `print` does not promise: llama.cpp's log thread shares the pipe."""
    os.write(1, f"\n{line}\n".encode(errors="replace"))


def choose_files(files: list[str], quant: str | None) -> list[str]:
    """One model out of a repository's files: a single GGUF, or every part of a split one."""
    models = sorted(name for name in files if name.endswith(".gguf") and "mmproj" not in name)
    matching = [name for name in models if (quant or DEFAULT_QUANT).lower() in name.lower()]
    if not (candidates := matching or ([] if quant else models)):
        raise LookupError(f"The repository has no such GGUF file. It has: {', '.join(models) or 'none'}.")
    stem, split, _ = candidates[0].partition("-00001-of-")
    return [name for name in candidates if name.startswith(f"{stem}-0")] if split else candidates[:1]


def fetch(name: re.Match[str]) -> str:
    import huggingface_hub as hub

    repo = name["repo"]
    try:  # what was fetched before needs no network
        folder = hub.snapshot_download(repo, local_files_only=True)
        cached = [
            os.path.relpath(os.path.join(top, one), folder)
            for top, _, names in os.walk(folder)
            for one in names
        ]
        files = [name["file"]] if name["file"] else choose_files(cached, name["quant"])
        return str([hub.hf_hub_download(repo, file, local_files_only=True) for file in files][0])
    except (OSError, LookupError):
        files = [name["file"]] if name["file"] else choose_files(hub.list_repo_files(repo), name["quant"])
    print(f"Downloading {repo}/{files[0]}", file=sys.stderr, flush=True)
    return str([hub.hf_hub_download(repo, file) for file in files][0])


def serve(source: str, window: int) -> None:
    name = None if os.path.isfile(source) else HUB_NAME.fullmatch(source)
    path = fetch(name) if name else source
    announce(LOADING)
    os.dup2(1, 2)  # llama.cpp's log is for the parent to read, not for the user's terminal

    import xllamacpp

    params = xllamacpp.CommonParams()
    params.model.path = path
    params.model_alias = {os.path.basename(path)}  # replies name it, and the log needs no full path
    params.hostnames, params.port, params.api_keys = ["127.0.0.1"], 0, [os.environ[KEY_VARIABLE]]
    params.n_ctx, params.n_parallel, params.offline, params.ui = window, 1, True, False
    if threads := os.environ.get("LLAMA_ARG_THREADS"):
        params.cpuparams.n_threads = params.cpuparams_batch.n_threads = int(threads)
    server = xllamacpp.Server(params)
    announce(f"{READY}{server.listening_address}")
    threading.Event().wait()


if __name__ == "__main__":
    try:
        serve(sys.argv[1], int(sys.argv[2]))
    except Exception as error:
        announce(" ".join(str(error).split()))
        os._exit(1)
