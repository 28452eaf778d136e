"""A way to the database that can be cut, as a network can. The other replicas keep theirs."""

import socket
import threading
from contextlib import suppress
from urllib.parse import urlsplit


class Relay:
    def __init__(self, url):
        self._target, self._listener = urlsplit(url).port, socket.create_server(("127.0.0.1", 0))
        self.url = url.replace(f":{self._target}/", f":{self._listener.getsockname()[1]}/")
        self.is_cut = False
        self.loses_reply_to = None  # the reply to the next message that holds these bytes never arrives
        self.cuts_at = None  # it is cut in place of sending the next message that holds these bytes
        self._sockets = []

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *error):
        self.cut()
        _end(self._listener)

    def cut(self):
        self.is_cut = True
        while self._sockets:
            _end(self._sockets.pop())

    def _accept(self):
        with suppress(OSError):
            while client := self._listener.accept()[0]:
                if self.is_cut:
                    client.close()
                    continue
                self._sockets += [client, server := socket.create_connection(("127.0.0.1", self._target))]
                doomed = threading.Event()
                threading.Thread(target=self._ask, args=(client, server, doomed), daemon=True).start()
                threading.Thread(target=self._answer, args=(server, client, doomed), daemon=True).start()

    def _ask(self, client, server, doomed):
        with suppress(OSError):
            while data := client.recv(1 << 20):
                if self.loses_reply_to and self.loses_reply_to in data:
                    self.loses_reply_to = None
                    doomed.set()
                if self.cuts_at and self.cuts_at in data:
                    self.cuts_at = None
                    self.cut()
                server.sendall(data)
        _end(server)

    def _answer(self, server, client, doomed):
        with suppress(OSError):
            while (data := server.recv(1 << 20)) and not doomed.is_set():
                client.sendall(data)
        _end(client)


def _end(one):
    with suppress(OSError):
        one.shutdown(socket.SHUT_RDWR)
    one.close()
