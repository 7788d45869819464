"""A stand-in for horovodrun in its Gloo mode: its HTTP store, and the variables that it sets.

Usage: horovodrun_standin.py ADDRESS NODE,NODE,... COMMAND...

Starts one rank on each listed node of with-cluster, or here for the node "localhost".
"""

import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

values: dict[str, bytes] = {}


class Store(BaseHTTPRequestHandler):
    def answer(self, status: int, body: bytes = b"") -> None:
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self) -> None:
        self.answer(200 if self.path in values else 404, values.get(self.path, b""))

    def do_PUT(self) -> None:
        body = self.rfile.read(int(self.headers["Content-Length"]))
        is_scope_and_key = self.path.count("/") == 2
        if is_scope_and_key:
            values[self.path] = body
        self.answer(200 if is_scope_and_key else 400)

    def log_message(self, format: str, *args: object) -> None:
        pass


def main() -> int:
    address, nodes, command = sys.argv[1], sys.argv[2].split(","), sys.argv[3:]
    server = ThreadingHTTPServer((address, 0), Store)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    ranks = []
    for rank, node in enumerate(nodes):
        variables = {
            "HOROVOD_RANK": str(rank),
            "HOROVOD_SIZE": str(len(nodes)),
            "HOROVOD_LOCAL_RANK": str(nodes[:rank].count(node)),
            "HOROVOD_LOCAL_SIZE": str(nodes.count(node)),
            "HOROVOD_HOSTNAME": node,
            "HOROVOD_CONTROLLER": "gloo",
            "HOROVOD_GLOO_RENDEZVOUS_ADDR": address,
            "HOROVOD_GLOO_RENDEZVOUS_PORT": str(server.server_port),
        }
        prefix = [] if node == "localhost" else ["on", node]
        ranks.append(subprocess.Popen(prefix + command, env=os.environ | variables))
    return max([abs(process.wait()) for process in ranks])


if __name__ == "__main__":
    sys.exit(main())
