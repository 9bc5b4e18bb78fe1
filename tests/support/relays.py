"""A relay on loopback whose open connections can go silent, as behind a NAT that has forgotten them, or break."""

import select
import socket
import socketserver
import threading
from contextlib import suppress


class SilencingRelay(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, target_port):
        super().__init__(("127.0.0.1", 0), None)
        self.port, self._target, self._age = self.server_address[1], target_port, 0
        self._break = None
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def silence(self):
        self._age += 1

    def break_at(self, lost, meanwhile=lambda: None):
        """Call ``meanwhile`` in place of passing on the next "request" or "answer", and close that connection."""
        self._break = lost, meanwhile

    def finish_request(self, client, address):
        born = self._age
        with socket.create_connection(("127.0.0.1", self._target)) as server, suppress(OSError):
            while data := (source := select.select([client, server], [], [])[0][0]).recv(65536):
                if self._break and self._break[0] == ("request" if source is client else "answer"):
                    meanwhile, self._break = self._break[1], None
                    meanwhile()
                    return
                if born == self._age:
                    (server if source is client else client).sendall(data)

    def __exit__(self, *exc_info):
        self.shutdown()
        self.server_close()
