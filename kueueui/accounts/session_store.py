"""The session engine. A copy of the database yields neither a usable session nor the token in one.

Only the browser has the session key. A row's primary key and its encryption key are two different HMACs of it.
"""

from base64 import urlsafe_b64encode
from datetime import UTC
from typing import Any, override

from cryptography.fernet import Fernet, InvalidToken
from django.contrib.sessions.backends import db
from django.contrib.sessions.base_session import AbstractBaseSession
from django.contrib.sessions.models import Session
from django.utils import timezone
from django.utils.crypto import salted_hmac

from kueueui.polling import precompile_lookup

_PRIMARY_KEY_LENGTH = 40
_fetch_sessions = precompile_lookup(lambda pk: Session.objects.filter(pk=pk).values_list("session_data", "expire_date"))


class SessionStore(db.SessionStore):
    @override
    def load(self) -> dict[str, Any]:
        for session_data, expires_at in _fetch_sessions(_compute_primary_key(self.session_key)):
            if expires_at.replace(tzinfo=expires_at.tzinfo or UTC) > timezone.now():  # SQLite stores no time zone
                return self.decode(session_data)
        self._session_key = None
        return {}

    @override
    def exists(self, session_key: str) -> bool:
        return super().exists(_compute_primary_key(session_key))

    @override
    def delete(self, session_key: str | None = None) -> None:
        if session_key := session_key or self.session_key:
            super().delete(_compute_primary_key(session_key))

    @override
    def create_model_instance(self, data: dict[str, Any]) -> AbstractBaseSession:
        row = super().create_model_instance(data)
        row.session_key = _compute_primary_key(row.session_key)
        return row

    @override
    def encode(self, session_dict: dict[str, Any]) -> str:
        return self._create_cipher().encrypt(self.serializer().dumps(session_dict)).decode()

    @override
    def decode(self, session_data: bytes | str) -> dict[str, Any]:
        try:
            return dict(self.serializer().loads(self._create_cipher().decrypt(session_data)))
        except InvalidToken:
            return {}

    def _create_cipher(self) -> Fernet:
        key = salted_hmac("kueueui.session.cipher", self.session_key or "", algorithm="sha256").digest()
        return Fernet(urlsafe_b64encode(key))


def _compute_primary_key(session_key: str | None) -> str:
    return salted_hmac("kueueui.session.row", session_key or "", algorithm="sha256").hexdigest()[:_PRIMARY_KEY_LENGTH]
