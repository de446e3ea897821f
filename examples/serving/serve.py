"""Serves a built model over HTTP. It needs only `tilewright-runtime`.

    python serve.py model.tw [HOST] [PORT]
    curl localhost:8000 -d '{"input_ids": [[101, 7592, 102]], "attention_mask": [[1, 1, 1]]}'

Python's own server keeps this short. Put a production one in its place.
"""

import json
import sys
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import tilewright as tw

LARGEST_REQUEST = 1 << 24  # bytes


def serve(path: str, host: str = "127.0.0.1", port: str = "8000") -> None:
    session = tw.InferenceSession(path)
    names = [output.name for output in session.get_outputs()]

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            try:
                size = min(max(int(self.headers.get("Content-Length", 0)), 0), LARGEST_REQUEST)
                outputs = session.run(None, json.loads(self.rfile.read(size)))
                status = HTTPStatus.OK
                reply = {name: x.tolist() for name, x in zip(names, outputs, strict=True)}
            except (ValueError, tw.TilewrightError) as error:
                status, reply = HTTPStatus.BAD_REQUEST, {"error": str(error)}
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

    with ThreadingHTTPServer((host, int(port)), Handler) as server:
        print(f"Listening on port {server.server_port}", flush=True)
        server.serve_forever()


if __name__ == "__main__":
    serve(*sys.argv[1:])
