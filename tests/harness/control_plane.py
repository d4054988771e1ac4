"""etcd and kube-apiserver on loopback. No controller runs: nothing is admitted, scheduled or garbage-collected."""

import datetime
import ipaddress
import json
import os
import secrets
import shutil
from pathlib import Path

import requests
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tests.harness.processes import Process, find_free_port, find_program

# Each user's groups. Only `admin` has permissions before a role is bound.
USERS = {
    "admin": "system:masters",
    "dashboard": "",
    "submitter": "",
    "outsider": "",
    "viewer": "",
    "queue-admin": "",
    "teammate": "team",
}


class ControlPlane:
    def __init__(self, directory: Path, flags=()) -> None:
        self.directory, self._flags = directory, flags
        self.certificate, self._key = directory / "tls.crt", directory / "tls.key"
        self.port = find_free_port()
        self.url = f"https://127.0.0.1:{self.port}"
        self.etcd_url = f"http://127.0.0.1:{find_free_port()}"
        self.tokens = {user: secrets.token_hex(16) for user in USERS}
        self.etcd = self.apiserver = None

    def start(self) -> None:
        etcd, apiserver = find_program("etcd"), find_program("kube-apiserver")
        self.directory.mkdir(parents=True, exist_ok=True)
        write_certificate(self.certificate, self._key)
        tokens = self.directory / "tokens.csv"
        rows = (f"{self.tokens[user]},{user},{user},{group}".rstrip(",") for user, group in USERS.items())
        tokens.write_text("\n".join(rows))
        peer = f"http://127.0.0.1:{find_free_port()}"
        # Collecting garbage less often trades a little memory for much of the servers' CPU time.
        environment = {"GOGC": "300"} | dict(os.environ)
        etcd_flags = {
            "data-dir": self.directory / "etcd",
            "listen-client-urls": self.etcd_url,
            "advertise-client-urls": self.etcd_url,
            "listen-peer-urls": peer,
            "initial-advertise-peer-urls": peer,
            "initial-cluster": f"default={peer}",
            "unsafe-no-fsync": "true",
            "quota-backend-bytes": 8 * 2**30,
        }
        plugins = ("ServiceAccount", "TaintNodesByCondition")
        disabled_plugins = [name for name in plugins if f"--enable-admission-plugins={name}" not in self._flags]
        apiserver_flags = {
            "etcd-servers": self.etcd_url,
            "bind-address": "127.0.0.1",
            "advertise-address": "127.0.0.1",
            "secure-port": self.port,
            "endpoint-reconciler-type": "none",
            "tls-cert-file": self.certificate,
            "tls-private-key-file": self._key,
            "token-auth-file": tokens,
            "authorization-mode": "RBAC",
            "service-account-issuer": "https://localhost",
            "service-account-key-file": self.certificate,
            "service-account-signing-key-file": self._key,
            "disable-admission-plugins": ",".join(disabled_plugins),
            "enable-priority-and-fairness": "false",
            "profiling": "false",
        }
        self.etcd = Process([etcd, *format_flags(etcd_flags)], self.directory / "etcd.log", env=environment)
        command = [apiserver, *format_flags(apiserver_flags), *self._flags]
        self.apiserver = Process(command, self.directory / "apiserver.log", env=environment)
        self._wait_for_apiserver()

    def stop(self, keep_data: bool = False) -> None:
        for process in filter(None, (self.apiserver, self.etcd)):
            process.stop()
        if not keep_data:
            shutil.rmtree(self.directory / "etcd", ignore_errors=True)

    def stop_apiserver(self) -> None:
        self.apiserver.stop()

    def start_apiserver(self) -> None:
        self.apiserver.start()
        self._wait_for_apiserver()

    def restart_apiserver(self) -> None:
        self.stop_apiserver()
        self.start_apiserver()

    def create_session(self, user: str = "admin") -> requests.Session:
        session = requests.Session()
        session.trust_env = False
        session.verify = str(self.certificate)
        session.headers["Authorization"] = f"Bearer {self.tokens[user]}"
        return session

    def write_kubeconfig(self, user: str = "admin", *, server: str = "") -> Path:
        """Write a kubeconfig for `user`. `server` replaces the API server's URL, with a proxy's or a closed port's."""
        cluster = {"server": server or self.url, "certificate-authority": str(self.certificate)}
        content = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "test",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": self.tokens[user]}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        }
        path = self.directory / f"{secrets.token_hex(4)}.kubeconfig"
        path.write_text(json.dumps(content))
        return path

    def _wait_for_apiserver(self) -> None:
        with self.create_session() as session:
            self.apiserver.wait_until(lambda: session.get(f"{self.url}/readyz", timeout=10).ok, timeout=300)


def format_flags(flags: dict) -> list[str]:
    return [f"--{name}={value}" for name, value in flags.items()]


def write_certificate(certificate: Path, key_file: Path, hostnames=(), key=None) -> None:
    """Write a self-signed certificate for loopback and `hostnames`, and its private `key`."""
    key = key or ec.generate_private_key(ec.SECP256R1())
    name = x509.Name.from_rfc4514_string("CN=localhost")
    now, year = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=365)
    hosts = [*map(x509.DNSName, ("localhost", *hostnames)), x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - year, now + year)
    signed_certificate = builder.add_extension(x509.SubjectAlternativeName(hosts), critical=False).sign(
        key, hashes.SHA256()
    )
    pem = serialization.Encoding.PEM
    certificate.write_bytes(signed_certificate.public_bytes(pem))
    key_format = serialization.PrivateFormat.TraditionalOpenSSL, serialization.NoEncryption()
    key_file.write_bytes(key.private_bytes(pem, *key_format))
