"""A fake SMTP submission server that accepts mail only after STARTTLS and authentication."""

import base64
import socketserver
import ssl
import threading
from contextlib import contextmanager

ADDRESS = "127.0.5.2"
LOGIN = b"AUTH PLAIN " + base64.b64encode(b"\0you@example.net\0YOUR_PASSWORD")


def handle_smtp_session(sock, context):
    """Accept one mail on the socket, and return the client's SMTP commands and message as text."""

    def exchange(reply):
        sock.sendall(f"{reply}\r\n".encode())
        return sock.recv(4096).strip()

    exchange("220 smtp.example.net")
    assert exchange("250-smtp.example.net\r\n250 STARTTLS") == b"STARTTLS"
    sock.sendall(b"220 Go on\r\n")
    with context.wrap_socket(sock, server_side=True) as sock:
        sock.recv(4096)
        assert exchange("250-smtp.example.net\r\n250 AUTH PLAIN") == LOGIN
        received = [exchange("235 Welcome"), exchange("250 Sender"), exchange("250 Recipient")]
        sock.sendall(b"354 Go on\r\n")
        with sock.makefile("rb") as lines:
            received += iter(lines.readline, b".\r\n")
        exchange("250 Taken")
        sock.sendall(b"221 Bye\r\n")
    return b" ".join(received).decode()


@contextmanager
def smarthost(lab):
    """Run the server as smtp.example.net on port 587, and yield a list of the mails it receives."""
    received = []
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(lab.certificate)

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            received.append(handle_smtp_session(self.request, context))

    lab.registrar["example.net."] += [f"smtp A {ADDRESS}"]
    lab.publish()
    with socketserver.TCPServer((ADDRESS, 587), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield received
        finally:
            server.shutdown()
