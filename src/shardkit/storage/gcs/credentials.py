"""Finding Application Default Credentials, and keeping their token fresh.

A token lasts an hour. For its last few minutes it is stale: requests go on using it while a thread
asks for the next, so that a failure of the token service holds nobody up.
"""

from __future__ import annotations

import threading
import time
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

import google.auth
import requests
from google.auth.compute_engine import detect_gce_residency_linux
from google.auth.credentials import TokenState
from google.auth.exceptions import DefaultCredentialsError, GoogleAuthError, TransportError
from google.auth.transport.requests import Request

from shardkit.errors import StorageError
from shardkit.storage.gcs.connections import STALL_SECONDS, bound_replies
from shardkit.storage.gcs.failures import SIGN_IN

_SCOPES = ["https://www.googleapis.com/auth/devstorage.read_write"]
_RENEWAL_PAUSE = 2.0  # after a stale token could not be renewed


def default_credentials() -> Any:
    try:
        return google.auth.default(scopes=_SCOPES, request=_Impatient())[0]
    except (GoogleAuthError, OSError) as error:
        reason = error if isinstance(error, OSError) else error.args[0]
        raise StorageError(
            f"Found no usable Google Cloud credentials ({str(reason).partition('. ')[0]}). "
            f"{SIGN_IN}. For a public bucket, pass --anonymous."
        ) from error


class _Impatient(Request):  # type: ignore[misc]
    """Asks for a metadata server once, in 3 s. The library's three tries and pauses take 12.

    Google's machines keep all the tries, since a new pod's server can be late.
    """

    def __call__(self, url: str, *arguments: Any, **options: Any) -> Any:
        try:
            return super().__call__(url, *arguments, **options)
        except TransportError as error:
            is_ping = not urlsplit(url).path
            if is_ping and not detect_gce_residency_linux():
                raise DefaultCredentialsError("none are set up on this machine") from error
            raise


class Signer:
    """Signs the requests of all threads. To an AuthorizedSession it looks like credentials."""

    def __init__(self, credentials: Any) -> None:
        self._credentials = credentials
        self._request = _TokenRequest(bound_replies(requests.Session(), 1))
        self._renewing = threading.Lock()
        self._renewing_early = threading.Lock()
        self._failure: GoogleAuthError | None = None  # of the latest renewal that failed

    def sign(self, method: str, url: str, headers: dict[str, str]) -> object:
        """Add a token to `headers` and return it, or None if access is anonymous."""
        credentials = self._credentials
        token = credentials.token
        if not credentials.valid:
            if credentials.token_state is TokenState.STALE:
                if self._renewing_early.acquire(blocking=False):
                    threading.Thread(
                        target=self._renew_early, args=[token], name="shardkit-token", daemon=True
                    ).start()
                credentials.apply(headers)
                return token
            self.renew(token)
        credentials.before_request(self._request, method, url, headers)
        return credentials.token

    def renew(self, old: object) -> None:
        """Replace this token. Threads that ask together share one try and its outcome."""
        earlier = self._failure
        with self._renewing:
            if self._credentials.token != old and self._credentials.valid:
                return
            if self._failure and self._failure is not earlier:
                raise self._failure
            try:
                self._credentials.refresh(self._request)
            except GoogleAuthError as failure:
                self._failure = failure
                raise

    def _renew_early(self, old: object) -> None:
        try:
            with suppress(GoogleAuthError, OSError):  # reported if it outlasts the token
                self.renew(old)
                return
            time.sleep(_RENEWAL_PAUSE)
        finally:
            self._renewing_early.release()

    def before_request(self, _: object, method: str, url: str, headers: dict[str, str]) -> None:
        self.sign(method, url, headers)

    def refresh(self, _: object) -> None:
        self.renew(self._credentials.token)


class _TokenRequest(Request):  # type: ignore[misc]
    """Waits as long as any other request does. The library would wait two minutes."""

    def __call__(self, *arguments: Any, timeout: Any = STALL_SECONDS, **options: Any) -> Any:
        return super().__call__(*arguments, timeout=timeout, **options)
