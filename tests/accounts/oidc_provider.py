"""A minimal OpenID Connect provider on loopback. It serves TLS, which kube-apiserver requires of an issuer."""

import base64
import hashlib
import html
import json
import secrets
import ssl
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlencode, urlsplit

import jwt
from cryptography.hazmat.primitives.asymmetric import rsa

from tests.harness.control_plane import write_certificate

CLIENT_ID, CLIENT_SECRET = "kueueui", "client-secret-for-tests"


class OidcProvider(ThreadingHTTPServer):
    """`accounts` maps account names to their claims. The authorization page has one link per account."""

    def __init__(self, directory, accounts):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.accounts, self.grants, self.issued_tokens = accounts, {}, []
        self.issuer = f"https://127.0.0.1:{self.server_port}"
        self.certificate, self.key = directory / "provider.crt", rsa.generate_private_key(65537, 2048)
        write_certificate(self.certificate, directory / "provider.key")
        tls_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls_context.load_cert_chain(self.certificate, directory / "provider.key")
        self.socket = tls_context.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *exc_info):
        self.shutdown()
        super().__exit__(*exc_info)

    def handle_error(self, *_):
        """Ignore connection errors: Chromium closes its first connection on the self-signed certificate."""

    def build_claims(self, account):
        standard_claims = {"iss": self.issuer, "aud": CLIENT_ID, "sub": account, "exp": int(time.time()) + 300}
        return standard_claims | self.accounts[account]

    def issue_id_token(self, account):
        self.issued_tokens.append(
            jwt.encode(self.build_claims(account), jwt.Key.load(self.key, "RS256"), "RS256", headers={"kid": "only"})
        )
        return self.issued_tokens[-1]


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        provider, url = self.server, urlsplit(self.path)
        if url.path == "/authorize":
            self._send_body(self._render_account_links(dict(parse_qsl(url.query))), "text/html")
        elif url.path == "/keys":
            key = jwt.algorithms.RSAAlgorithm.to_jwk(provider.key.public_key(), as_dict=True)
            self._send_body(json.dumps({"keys": [key | {"kid": "only", "alg": "RS256"}]}))
        else:
            paths = {"issuer": "", "authorization_endpoint": "/authorize", "token_endpoint": "/token"}
            paths |= {"jwks_uri": "/keys"}
            self._send_body(json.dumps({name: provider.issuer + path for name, path in paths.items()}))

    def do_POST(self):
        form = dict(parse_qsl(self.rfile.read(int(self.headers["Content-Length"])).decode()))
        account, auth_request = self.server.grants.pop(form["code"])
        challenge = base64.urlsafe_b64encode(hashlib.sha256(form["code_verifier"].encode()).digest()).rstrip(b"=")
        actual = form["client_secret"], form["redirect_uri"], challenge.decode()
        if actual != (CLIENT_SECRET, auth_request["redirect_uri"], auth_request["code_challenge"]):
            self.send_error(400)
        else:
            self._send_body(json.dumps({"access_token": "unused", "id_token": self.server.issue_id_token(account)}))

    def _render_account_links(self, auth_request):
        responses = {"Cancel": {"error": "access_denied"}}
        for account in self.server.accounts:
            code = secrets.token_hex(8)
            self.server.grants[code] = account, auth_request
            responses[account] = {"code": code}
        callback_url = f"{auth_request['redirect_uri']}?{urlencode({'state': auth_request['state']})}"
        return "".join(
            f'<p><a href="{html.escape(f"{callback_url}&{urlencode(response)}")}">{name}</a>'
            for name, response in responses.items()
        )

    def _send_body(self, body, content_type="application/json"):
        self.send_response(200)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body.encode())))
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *_):
        pass
