"""HTTP and SOCKS5 proxies between the client and an API server."""

import base64
import socket
import threading
from selectors import EVENT_READ, DefaultSelector
from socketserver import StreamRequestHandler, ThreadingTCPServer
from urllib.parse import quote, urlsplit

import pytest

from kueueui.cluster.client import Client
from kueueui.cluster.errors import ClusterError
from tests.cluster.kubeconfigs import fetch_user_info, write_kubeconfig

PASSWORD = "p@ss:wörd/1"
USER_INFO = f"user:{quote(PASSWORD, safe='')}"
# Only the proxy resolves this name.
SERVER_FIELDS = {"server": "https://cluster.invalid:6443", "tls-server-name": "127.0.0.1"}


class TunnelHandler(StreamRequestHandler):
    """Accepts CONNECT or SOCKS5 with PASSWORD, and always tunnels to the test cluster."""

    def handle(self):
        is_socks = self.rfile.peek(1).startswith(b"\x05")
        if host := self.negotiate_socks() if is_socks else self.negotiate_connect():
            self.server.requested_hosts.append(host)
            # select.select() rejects a file descriptor above 1023.
            with socket.create_connection(self.server.upstream_address) as upstream, DefaultSelector() as selector:
                selector.register(upstream, EVENT_READ, self.connection)
                selector.register(self.connection, EVENT_READ, upstream)
                while data := (key := selector.select()[0][0]).fileobj.recv(2**16):
                    key.data.sendall(data)

    def negotiate_connect(self):
        lines = list(iter(lambda: self.rfile.readline().strip(), b""))
        is_authorized = any(line.endswith(b"Basic " + base64.b64encode(f"user:{PASSWORD}".encode())) for line in lines)
        self.wfile.write(b"HTTP/1.1 %s\r\n\r\n" % (b"200 OK" if is_authorized else b"407 Authentication Required"))
        return is_authorized and lines[0].split()[1].decode().partition(":")[0]

    def negotiate_socks(self):
        def read_field(skipped_byte_count):
            return self.rfile.read(self.rfile.read(skipped_byte_count + 1)[-1]).decode()

        read_field(1)  # the authentication methods
        self.wfile.write(b"\x05\x02")
        is_authorized = (read_field(1), read_field(0)) == ("user", PASSWORD)
        self.wfile.write(bytes([1, not is_authorized]))
        if not is_authorized:
            return None
        host = read_field(4)
        self.rfile.read(2)  # the port
        self.wfile.write(b"\x05\x00\x00\x01" + bytes(6))
        return host


@pytest.fixture
def proxy(cluster):
    with ThreadingTCPServer(("127.0.0.1", 0), TunnelHandler) as server:
        server.daemon_threads, server.requested_hosts = True, []
        server.upstream_address = "127.0.0.1", urlsplit(cluster.url).port
        server.netloc = f"127.0.0.1:{server.server_address[1]}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("scheme", ["http", "socks5"])
@pytest.mark.parametrize("is_in_kubeconfig", [True, False])
def test_proxy_with_password_resolves_the_server(cluster, proxy, tmp_path, monkeypatch, scheme, is_in_kubeconfig):
    url = f"{scheme}://{USER_INFO}@{proxy.netloc}"
    monkeypatch.setenv("https_proxy", "" if is_in_kubeconfig else url)
    monkeypatch.setenv("no_proxy", "*" if is_in_kubeconfig else "other.invalid")
    fields = SERVER_FIELDS | ({"proxy-url": url} if is_in_kubeconfig else {})
    assert fetch_user_info(Client(write_kubeconfig(cluster, tmp_path, cluster_fields=fields)))["username"] == "admin"
    assert proxy.requested_hosts == ["cluster.invalid"]


def test_environment_proxy_does_not_apply_to_loopback(cluster, proxy, monkeypatch):
    monkeypatch.setenv("https_proxy", f"{USER_INFO}@{proxy.netloc}")
    monkeypatch.setenv("no_proxy", "")
    assert fetch_user_info(Client(str(cluster.write_kubeconfig())))["username"] == "admin"
    assert proxy.requested_hosts == []


@pytest.mark.parametrize(
    ("prefix", "expected_message"),
    [
        ("http://user:wrong-secret", "407"),
        ("socks5://user:wrong-secret", "authentication failed"),
        ("ftp://user:wrong-secret", "must have the form"),
        ("http://user:wrong-secret/", "must have the form"),
    ],
)
def test_proxy_error_omits_the_password(cluster, proxy, tmp_path, prefix, expected_message):
    kubeconfig = write_kubeconfig(cluster, tmp_path, cluster_fields={"proxy-url": f"{prefix}@{proxy.netloc}"})
    with pytest.raises(ClusterError, match=expected_message) as raised:
        fetch_user_info(Client(kubeconfig))
    assert "wrong-secret" not in str(raised.value)
