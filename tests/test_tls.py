"""Certificates without an Authority Key Identifier, as older managed clusters have, are verified as kubectl does."""

import datetime
import json
import ssl
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from kueueui.accounts.oidc import OidcAdapter
from kueueui.cluster.client import Client
from kueueui.cluster.errors import ClusterError
from tests.harness import Process, build_product_environment, find_free_port, find_program, run_kueueui

PEM = serialization.Encoding.PEM


def write_certificates(directory, is_self_signed=False):
    """Write ca.crt, and leaf.pem with a key and a certificate for `localhost` that the CA signed."""
    directory.mkdir()
    ca_key, leaf_key = ec.generate_private_key(ec.SECP256R1()), ec.generate_private_key(ec.SECP256R1())
    ca_name, leaf_name = (x509.Name.from_rfc4514_string(name) for name in ("CN=kubernetes", "CN=localhost"))
    if is_self_signed:
        ca_name, ca_key = leaf_name, leaf_key
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)

    def sign_certificate(name, key, extension):
        builder = x509.CertificateBuilder(ca_name, name, key.public_key(), 1, now - day, now + day)
        return builder.add_extension(extension, critical=False).sign(ca_key, hashes.SHA256()).public_bytes(PEM)

    leaf = sign_certificate(leaf_name, leaf_key, x509.SubjectAlternativeName([x509.DNSName("localhost")]))
    ca = leaf if is_self_signed else sign_certificate(ca_name, ca_key, x509.BasicConstraints(True, None))
    (directory / "ca.crt").write_bytes(ca)
    private_key = leaf_key.private_bytes(PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    (directory / "leaf.pem").write_bytes(private_key + leaf)


class EmptyPageHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        page = {"results": [], "next": None, "client_certificate": bool(self.connection.getpeercert())}
        self.wfile.write(json.dumps(page).encode())


@pytest.fixture
def port(tmp_path):
    for name in ("trusted", "other"):
        write_certificates(tmp_path / name)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "trusted/leaf.pem")
    context.load_verify_locations(tmp_path / "trusted/ca.crt")
    context.verify_mode = ssl.CERT_OPTIONAL
    with HTTPServer(("127.0.0.1", 0), EmptyPageHandler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server.server_port
        server.shutdown()


def create_client(directory, server, cluster, user=None):
    kubeconfig = {
        "current-context": "test",
        "clusters": [{"name": "test", "cluster": {"server": server} | cluster}],
        "users": [{"name": "test", "user": user or {"token": "token"}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
    }
    (directory / "kubeconfig").write_text(json.dumps(kubeconfig))
    return Client(str(directory / "kubeconfig"))


@pytest.mark.parametrize(
    ("host", "cluster"),
    [
        ("localhost", {"certificate-authority": "trusted/ca.crt"}),
        ("127.0.0.1", {"certificate-authority": "trusted/ca.crt", "tls-server-name": "localhost"}),
        ("127.0.0.1", {"insecure-skip-tls-verify": True}),
    ],
)
@pytest.mark.filterwarnings("ignore::urllib3.exceptions.InsecureRequestWarning")
def test_client_accepts_certificate_without_authority_key_identifier(port, tmp_path, host, cluster):
    assert create_client(tmp_path, f"https://{host}:{port}", cluster).get_json("/")["results"] == []


def test_client_presents_client_certificate(port, tmp_path):
    user = dict.fromkeys(("client-certificate", "client-key"), "trusted/leaf.pem")
    client = create_client(tmp_path, f"https://localhost:{port}", {"certificate-authority": "trusted/ca.crt"}, user)
    assert client.get_json("/")["client_certificate"]


@pytest.mark.parametrize(("host", "ca"), [("localhost", "other"), ("127.0.0.1", "trusted")])
def test_client_rejects_wrong_ca_or_host_name(port, tmp_path, host, ca):
    with pytest.raises(ClusterError, match="certificate verify failed"):
        create_client(tmp_path, f"https://{host}:{port}", {"certificate-authority": f"{ca}/ca.crt"}).get_json("/")


@pytest.mark.parametrize(
    ("host", "ca", "is_accepted"),
    [("localhost", "trusted", True), ("localhost", "other", False), ("127.0.0.1", "trusted", False)],
)
def test_server_option_verifies_ca_and_host_name(port, tmp_path, host, ca, is_accepted):
    environment = {"SSL_CERT_FILE": tmp_path / ca / "ca.crt", "KUEUEUI_TOKEN": "token"}
    result = run_kueueui("explain", "-A", "--server", f"https://{host}:{port}", home=tmp_path, env=environment)
    assert (result.returncode == 0, "certificate verify failed" in result.stderr) == (is_accepted, not is_accepted)


@pytest.fixture(scope="module")
def tls_redis(tmp_path_factory):
    """Return the port of a Redis server that accepts only TLS, and the directory of its certificates."""
    directory, port = tmp_path_factory.mktemp("redis") / "certificates", find_free_port()
    write_certificates(directory, is_self_signed=True)  # redis-py requires key identifiers in any other chain
    options = f"--bind 127.0.0.1 --port 0 --tls-port {port} --tls-auth-clients no"
    options += " --tls-cert-file leaf.pem --tls-key-file leaf.pem"
    with Process([find_program("redis-server"), *options.split()], directory / "log", cwd=directory) as server:
        server.wait_until(lambda: "Ready to accept" in server.log)
        yield port, directory


@pytest.mark.parametrize(
    ("host", "is_ca_trusted", "is_accepted"),
    [("localhost", True, True), ("localhost", False, False), ("127.0.0.1", True, False)],
)
def test_celery_verifies_the_certificate_of_redis(tls_redis, tmp_path, host, is_ca_trusted, is_accepted):
    port, directory = tls_redis
    variables = {"REDIS_URL": f"rediss://{host}:{port}/0", "KUEUEUI_SQLITE_FILE": tmp_path / "database"}
    variables |= {"SSL_CERT_FILE": directory / "ca.crt"} if is_ca_trusted else {}
    script = "from kueueui.drivers.celery import app; app.connection_for_write().connect()"
    environment = build_product_environment(tmp_path, variables)
    result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert (result.returncode == 0, "certificate verify failed" in result.stderr) == (is_accepted, not is_accepted)


@pytest.mark.parametrize("variable", ["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"])
def test_oidc_client_trusts_only_the_configured_ca(port, tmp_path, monkeypatch, variable):
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setenv(variable, str(tmp_path / "trusted/ca.crt"))
    assert OidcAdapter().get_requests_session().get(f"https://localhost:{port}").ok
    monkeypatch.setenv(variable, str(tmp_path / "other/ca.crt"))
    with pytest.raises(OSError, match="certificate verify failed"):
        OidcAdapter().get_requests_session().get(f"https://localhost:{port}")
