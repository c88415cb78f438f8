"""A backend is reached through a web proxy, and under a company's own certificate authority."""

import asyncio
import os
import select
import socket
import ssl
import threading
from base64 import b64encode
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import trustme

from pinfold.backends.server import NETWORK_VARIABLES, Backend, _trusting, web_proxy
from pinfold.core.errors import ApiError

FAR = "https://models.invalid/v1"
PASSWORD = b64encode(b"me:s3cret").decode()


class Handler(BaseHTTPRequestHandler):
    """Answers as a backend, and as a web proxy whose every tunnel leads to the test's own TLS server."""

    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b'{"asked": "%s"}' % self.path.encode())

    def do_CONNECT(self):
        allowed = self.headers["proxy-authorization"] == f"Basic {PASSWORD}"
        self.send_response(200 if allowed else 407)
        self.end_headers()
        with socket.create_connection(self.server.tunnels_to) as far:
            other = {far: self.connection, self.connection: far}
            while allowed and (data := (source := select.select(list(other), [], [])[0][0]).recv(2**16)):
                other[source].sendall(data)

    def log_message(self, *_):
        pass


@pytest.fixture
def company(tmp_path, monkeypatch):
    """The addresses of a TLS server and of a proxy, and the file of the authority that signed for the first."""
    for name in NETWORK_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    _trusting.cache_clear()
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1", "models.invalid").configure_cert(context)
    authority.cert_pem.write_to_path(pem := tmp_path / "company.pem")
    secure, proxy = servers = [ThreadingHTTPServer(("127.0.0.1", 0), Handler) for _ in range(2)]
    secure.socket, proxy.tunnels_to = context.wrap_socket(secure.socket, server_side=True), secure.server_address
    for server in servers:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield f"https://127.0.0.1:{secure.server_port}/v1", f"127.0.0.1:{proxy.server_port}", pem
    for server in servers:
        server.shutdown()
        server.server_close()
    _trusting.cache_clear()


def ask(url):
    """The path that the server was asked for, or why it was not."""

    async def fetch():
        backend = Backend([url])
        try:
            return (await backend.fetch("/v1/models", {}))["asked"]
        except ApiError as error:
            return error.message
        finally:
            await backend.close()

    return asyncio.run(fetch())


@pytest.mark.parametrize("saved", [bytes, lambda pem: b"\xef\xbb\xbf" + pem.replace(b"\n", b"\r\n")])
@pytest.mark.parametrize("name", ["NODE_EXTRA_CA_CERTS", "CODEX_CA_CERTIFICATE", "SSL_CERT_FILE"])
def test_an_unknown_authority_is_named_as_the_cause_until_a_variable_adds_it(company, monkeypatch, name, saved):
    url, _, pem = company
    assert "is not trusted: unable to get local issuer certificate" in ask(url)
    pem.write_bytes(saved(pem.read_bytes()))
    monkeypatch.setenv(name, str(pem))
    assert ask(url) == "/v1/models"
    assert "is not trusted: Hostname mismatch" in ask(url.replace("127.0.0.1", "localhost"))


def test_the_systems_authorities_are_trusted(company, monkeypatch):
    url, _, pem = company
    monkeypatch.setattr(ssl, "get_default_verify_paths", lambda: ssl.DefaultVerifyPaths(*[None] * 6))
    monkeypatch.setattr("truststore._openssl._CA_FILE_CANDIDATES", [str(pem)])
    assert ask(url) == "/v1/models"


def test_a_file_that_is_missing_is_named_and_trusts_nobody(company, monkeypatch, caplog):
    monkeypatch.setenv("SSL_CERT_FILE", f"{company[2]}.gone")
    assert "is not trusted" in ask(company[0]) and "SSL_CERT_FILE is ignored" in caplog.text


def test_calls_go_through_the_web_proxy(company, monkeypatch):
    _, proxy, pem = company
    monkeypatch.setenv("HTTP_PROXY", proxy)
    assert ask("http://models.invalid/v1") == "http://models.invalid/v1/models"
    monkeypatch.setenv("HTTPS_PROXY", f"http://me:s3cret@{proxy}")
    assert "is not trusted" in ask(FAR)
    monkeypatch.setenv("NODE_EXTRA_CA_CERTS", str(pem))
    assert ask(FAR) == "/v1/models"


@pytest.mark.parametrize(
    ("scheme", "cause"), [("http", "which answered 407"), ("ftp", "must be an http, https or socks5 URL")]
)
def test_a_proxy_that_fails_is_named_without_its_password(company, monkeypatch, scheme, cause):
    monkeypatch.setenv("HTTPS_PROXY", f"{scheme}://me:wr0ng@{company[1]}")
    assert cause in (message := ask(FAR)) and "wr0ng" not in message


def test_this_machine_and_what_no_proxy_lists_are_reached_directly(monkeypatch):
    monkeypatch.setattr(os, "environ", {"https_proxy": "proxy.invalid:3128", "no_proxy": "near.invalid, 10.0.0.0/8"})
    direct = ("gpu.near.invalid", "10.1.2.3:8000", "localhost", "127.0.0.1", "0.0.0.0:8000", "[::1]:8000")
    assert [web_proxy(f"https://{host}/v1") for host in direct] == [None] * len(direct)
    assert {web_proxy(url) for url in (FAR, "https://192.0.2.1/v1")} == {"http://proxy.invalid:3128"}
    assert web_proxy("http://models.invalid/v1") is None
