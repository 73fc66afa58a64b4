"""A proxy on loopback that breaks streams, as the death of an ingress does."""

import contextlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextlib.contextmanager
def cutting_proxy(server, hangs=False):
    """Gives its address, and the `Last-Event-ID` of each request for a stream.

    A new stream is cut inside its third event, or with `hangs` falls silent there. The first try
    to resume it gets a 502, the second ends cleanly after one event, and the third is served.
    """
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def forward(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            response = server.http.request(
                self.command, self.path, content=body, headers=self.headers.items()
            )
            status, content = response.status_code, response.content
            length = len(content)
            if "event-stream" in response.headers["Content-Type"]:
                events = content.split(b"\n\n")
                asked.append(self.headers["Last-Event-ID"])
                if len(asked) % 4 == 1:
                    content = b"\n\n".join(events[:3])[:-20]
                elif len(asked) % 4 == 2:
                    status, content, length = 502, b"Bad gateway", 11
                elif len(asked) % 4 == 3:
                    content, length = events[0] + b"\n\n", len(events[0]) + 2
            self.send_response(status)
            self.send_header("Content-Type", response.headers["Content-Type"])
            self.send_header("Content-Length", length)
            self.end_headers()
            self.wfile.write(content)
            if hangs and len(content) < length:
                self.rfile.read()  # Until the client gives up.

        do_GET = do_POST = forward

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as proxy:
        threading.Thread(target=proxy.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{proxy.server_port}", asked
        finally:
            proxy.shutdown()
