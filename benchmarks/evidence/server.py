"""Serves one GGUF model on loopback, to several callers at once, and prints its address."""

import os
import sys
import threading

import xllamacpp

SLOTS = 8  # a CPU writes several replies in little more time than one
READY = "ready at "


def serve(path: str, window: int, threads: int) -> None:
    params = xllamacpp.CommonParams()
    params.model.path, params.model_alias = path, {os.path.basename(path)}
    params.hostnames, params.port, params.offline, params.ui = ["127.0.0.1"], 0, True, False
    params.n_ctx, params.n_parallel, params.kv_unified = window * SLOTS, SLOTS, False
    params.cpuparams.n_threads = params.cpuparams_batch.n_threads = threads
    server = xllamacpp.Server(params)
    os.write(1, f"\n{READY}{server.listening_address}\n".encode())
    threading.Event().wait()


if __name__ == "__main__":
    serve(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
