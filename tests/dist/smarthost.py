"""A mail provider's submission port, which takes mail only after STARTTLS and a login."""

import base64
import socketserver
import ssl
import threading
from contextlib import contextmanager

ADDRESS = "127.0.5.2"
LOGIN = b"AUTH PLAIN " + base64.b64encode(b"\0you@example.net\0YOUR_PASSWORD")


def converse(sock, context):
    """Return the commands and the message of one connection."""

    def exchange(reply):
        sock.sendall(f"{reply}\r\n".encode())
        return sock.recv(4096).strip()

    exchange("220 smtp.example.net")
    assert exchange("250-smtp.example.net\r\n250 STARTTLS") == b"STARTTLS"
    sock.sendall(b"220 Go on\r\n")
    with context.wrap_socket(sock, server_side=True) as sock:
        sock.recv(4096)
        assert exchange("250-smtp.example.net\r\n250 AUTH PLAIN") == LOGIN
        said = [exchange("235 Welcome"), exchange("250 Sender"), exchange("250 Recipient")]
        sock.sendall(b"354 Go on\r\n")
        with sock.makefile("rb") as lines:
            said += iter(lines.readline, b".\r\n")
        exchange("250 Taken")
        sock.sendall(b"221 Bye\r\n")
    return b" ".join(said).decode()


@contextmanager
def smarthost(lab):
    received = []
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(lab.certificate)

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            received.append(converse(self.request, context))

    lab.registrar["example.net."] += [f"smtp A {ADDRESS}"]
    lab.publish()
    with socketserver.TCPServer((ADDRESS, 587), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield received
        finally:
            server.shutdown()
