"""A relay on loopback whose open connections can go silent, as behind a NAT that has forgotten them."""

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
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def silence(self):
        self._age += 1

    def finish_request(self, client, address):
        born = self._age
        with socket.create_connection(("127.0.0.1", self._target)) as server, suppress(OSError):
            while data := (source := select.select([client, server], [], [])[0][0]).recv(65536):
                if born == self._age:
                    (server if source is client else client).sendall(data)

    def __exit__(self, *exc_info):
        self.shutdown()
        self.server_close()
