"""One process's way to Cloud Storage: its credentials, its connections, and how it retries.

A failure that may pass is tried again for three minutes. The one exception is a user's very first
contact, where silence more likely means a wrong setting than an outage: that fails in seconds. Once
the service has answered this process or one that it was forked from, and in any worker, there is no
such hurry, and even a failure to sign in or to renew a token counts as one that may pass.
"""

from __future__ import annotations

import logging
import os
import random
import ssl
import threading
import time
from collections.abc import Callable
from functools import partial
from http.client import HTTPException
from typing import Any, TypeVar

import requests
from google.api_core.exceptions import GoogleAPICallError
from google.auth.credentials import AnonymousCredentials
from google.auth.exceptions import GoogleAuthError, TransportError
from google.auth.transport.requests import AuthorizedSession
from google.cloud.storage import Client
from google.cloud.storage.exceptions import DataCorruption

from shardkit.errors import NotFound, StorageError
from shardkit.storage.gcs import connections, failures
from shardkit.storage.gcs.connections import Connections, Response
from shardkit.storage.gcs.credentials import Signer, default_credentials
from shardkit.storage.gcs.failures import SIGN_IN, Garbled, Refused
from shardkit.storage.gcs.second_requests import SecondRequests
from shardkit.storage.store import Access, is_worker
from shardkit.storage.threads import abandonable, pause
from shardkit.storage.traffic import Traffic
from shardkit.text import printable

T = TypeVar("T")

RETRY_SECONDS = 180.0
FIRST_CONTACT_SECONDS = 4.0
_QUIET_SECONDS = 5.0  # of failing, before a warning is logged
_SECONDS_BETWEEN_WARNINGS = 30.0
_FIRST_PAUSE = 0.1
_LONGEST_PAUSE = 20.0

MOST_IN_FLIGHT = 128
_FEWEST_IN_FLIGHT = 2
# Together these hold the limit steady at one refusal in twelve. Halving on each refusal, as TCP
# does, would let a few stray 503s cost nearly all of the speed.
_GROWTH = 1.01
_CUT = 0.9

_Key = tuple[str, Access]  # the emulator's address, if any, and how to sign in

_log = logging.getLogger("shardkit")
_next_warning = 0.0
_answered: set[_Key] = set()  # a forked child keeps these
_services: dict[_Key, Service] = {}
_services_lock = threading.Lock()
_jitter = random.SystemRandom()  # leaves the caller's seeded stream alone


def _forget_services() -> None:
    global _services_lock
    _services.clear()
    _services_lock = threading.Lock()


# A child must share neither sockets nor held locks with its parent.
os.register_at_fork(after_in_child=_forget_services)


def service_for(access: Access) -> Service:
    """Return this process's service, signing in on first use."""
    key = os.environ.get("STORAGE_EMULATOR_HOST", ""), access
    if service := _services.get(key):
        return service
    retries = _Retries("Signing in to Google Cloud")
    while True:
        try:
            return abandonable(lambda: _start_service(key))
        except _NotSignedIn as error:
            if _is_first_contact(key):
                raise StorageError(str(error)) from error
            retries.wait(error)


def _start_service(key: _Key) -> Service:
    with _services_lock:
        if key not in _services:
            for stale in [other for other in _services if other[0] != key[0]]:
                _services.pop(stale).connections.close()
            _services[key] = Service(*key)
        return _services[key]


def _is_first_contact(key: _Key) -> bool:
    return key not in _answered and not is_worker()


class _NotSignedIn(Exception):
    """No credentials were found, or they could not be loaded. A VM's come over the network."""


class _Retries:
    """The pauses between the tries of one request: backoff with jitter, a warning, and an end."""

    def __init__(self, what: str) -> None:
        self._what, self._pause = what, _FIRST_PAUSE
        self._began = time.monotonic()
        self._first_failure: float | None = None

    def failing_seconds(self) -> float:
        return time.monotonic() - self._first_failure if self._first_failure else 0.0

    def wait(self, failure: Exception) -> None:
        """Pause before the next try, or raise if there have been enough."""
        global _next_warning
        now, reason = time.monotonic(), printable(str(failure) or type(failure).__name__)
        self._first_failure = self._first_failure or now
        if (seconds := self.failing_seconds()) > RETRY_SECONDS:
            is_sign_in = isinstance(failure, GoogleAuthError)
            revoked = f" If the credentials were revoked: {SIGN_IN}." if is_sign_in else ""
            raise StorageError(
                f"{self._what} kept failing for {seconds:.0f} s ({reason}). Run the same command "
                f"again: finished work is kept.{revoked}"
            ) from failure
        if now - self._began > _QUIET_SECONDS and now >= _next_warning:
            _next_warning = now + _SECONDS_BETWEEN_WARNINGS  # one for all threads
            message = "%s: failing for %.0f s (%s). Trying for up to %.0f s more."
            _log.warning(message, self._what, now - self._began, reason, RETRY_SECONDS - seconds)
        pause(_jitter.uniform(self._pause / 2, self._pause))
        self._pause = min(2 * self._pause, _LONGEST_PAUSE)


def _credentials(emulator: str, access: Access) -> Any:
    return AnonymousCredentials() if emulator or access.anonymous else default_credentials()


def library_options(*, uploading: bool = False) -> dict[str, Any]:
    """Return the arguments that leave retrying a library call to `Service.call`."""
    # The first of requests' two time-outs covers sending as well as connecting.
    first = connections.STALL_SECONDS if uploading else connections.CONNECT_SECONDS
    return {"retry": None, "timeout": (first, connections.STALL_SECONDS)}


class Throttle:
    """A limit on requests in flight that falls when the service pushes back.

    Enter it around each request.
    """

    def __init__(self) -> None:
        self.limit = float(MOST_IN_FLIGHT)
        self._in_flight = 0
        self._room = threading.Condition(threading.Lock())

    def __enter__(self) -> None:
        with self._room:
            while self._in_flight >= int(self.limit):
                self._room.wait()
            self._in_flight += 1

    def __exit__(self, failure: object, *_: object) -> None:
        with self._room:
            self._in_flight -= 1
            if failure is None:
                self.limit = min(self.limit * _GROWTH, MOST_IN_FLIGHT)
            self._room.notify(int(self.limit) - self._in_flight)

    def pushed_back(self) -> None:
        with self._room:
            self.limit = max(self.limit * _CUT, _FEWEST_IN_FLIGHT)


class Service:
    """The client library for listings and small writes; plain connections for the rest."""

    def __init__(self, emulator: str, access: Access) -> None:
        self.access, self._key = access, (emulator, access)
        self.throttle = Throttle()
        asks_again = os.environ.get("SHARDKIT_SECOND_REQUESTS") != "0"
        self._second_requests = SecondRequests() if asks_again else None
        self._known_buckets: set[str] = set()
        if emulator and "://" not in emulator:
            emulator = f"http://{emulator}"
        try:
            credentials = _credentials(emulator, access)
            self._signer = Signer(credentials)
            session = connections.bound_replies(AuthorizedSession(self._signer), MOST_IN_FLIGHT)
            self.client = Client(
                project=None,
                credentials=credentials,
                client_options={"api_endpoint": emulator.rstrip("/")} if emulator else None,
                _http=session,
            )
        except StorageError as error:
            raise _NotSignedIn(error) from error
        except (GoogleAuthError, ValueError) as error:  # it asks them for their universe domain
            message = f"Cannot use the Google Cloud credentials ({error}). {SIGN_IN}."
            raise _NotSignedIn(message) from error
        # Else the library asks for each bucket's metadata in a thread, only to label its traces.
        self.client._bucket_metadata_cache = None
        self.endpoint: str = self.client.api_endpoint
        self.connections = Connections(self.endpoint, session)

    def bucket(self, name: str) -> Any:
        return self.client.bucket(name, user_project=self.access.billing_project)

    def get(
        self, path: str, headers: dict[str, str], size: int | None, traffic: Traffic | None
    ) -> Response:
        """Send one signed GET, and once more with a new token if the token is refused.

        `size` is that of the expected reply, where it is known, by which lateness is judged.
        """

        def ask() -> tuple[object, Response]:
            signed = dict(headers)
            token = self._signer.sign("GET", self.endpoint + path, signed)
            send = partial(self.connections.request, "GET", path, signed, None)
            if self._second_requests:
                return token, self._second_requests.first_answer(send, size, traffic)
            return token, send()

        token, response = ask()
        if response.status == 401 and token:
            self._signer.renew(token)
            _, response = ask()
        return response

    def call(
        self, bucket: str, name: str, attempt: Callable[[], T], traffic: Traffic | None = None
    ) -> T:
        """Repeat `attempt` until it works or its failure is lasting."""
        retries, is_retry = _Retries(f"Requests for gs://{bucket}/{name}"), False
        while True:
            if traffic:
                traffic.add(requests=1, retries=is_retry)
            try:
                return abandonable(lambda: self._attempt(attempt))
            except Refused as refusal:
                if refusal.status != 401:  # which is no sign that the credentials work
                    _answered.add(self._key)
                if refusal.status in failures.PUSH_BACK:
                    self.throttle.pushed_back()
                if refusal.status not in failures.PASSING:
                    raise self._explain(refusal, bucket, name) from refusal
                failure: Exception = refusal
            except (Garbled, DataCorruption) as error:
                _answered.add(self._key)
                failure = error
            except (GoogleAuthError, OSError, HTTPException) as error:
                self._check_settings(error, retries.failing_seconds())
                failure = error
            retries.wait(failure)
            is_retry = True

    def _attempt(self, attempt: Callable[[], T]) -> T:
        try:
            with self.throttle:
                result = attempt()
        except GoogleAPICallError as error:
            refusal = failures.refused(error.response.status_code, error.response.content)
            if refusal.status == 400 and "calculated CRC32C" in refusal.message:
                raise Garbled(refusal.message) from error
            raise refusal from error
        _answered.add(self._key)
        return result

    def _check_settings(self, failure: Exception, failing_seconds: float) -> None:
        """Raise if a request that got no answer points to a wrong setting, not to an outage."""
        if isinstance(failure, ssl.SSLCertVerificationError) or (
            isinstance(failure, requests.exceptions.SSLError)
            and "CERTIFICATE_VERIFY_FAILED" in str(failure)
        ):
            raise StorageError(
                f"The certificate of {self.endpoint} is not trusted. Behind a proxy that "
                "inspects TLS, set REQUESTS_CA_BUNDLE to its authority's certificate."
            ) from failure
        if not _is_first_contact(self._key):
            return
        if isinstance(failure, GoogleAuthError) and not (
            isinstance(failure, TransportError) or failure.retryable
        ):
            raise StorageError(
                f"Cannot renew the Google Cloud credentials ({failure}). {SIGN_IN}."
            ) from failure
        if failing_seconds > FIRST_CONTACT_SECONDS:
            raise StorageError(
                f"Cannot reach {self.endpoint} ({type(failure).__name__}). Check the network, "
                "HTTPS_PROXY and STORAGE_EMULATOR_HOST."
            ) from failure

    def _explain(self, refusal: Refused, bucket: str, name: str) -> StorageError:
        error = failures.explain(refusal, bucket, name, anonymous=self.access.anonymous)
        if isinstance(error, NotFound) and not refusal.message.startswith("No such object"):
            # A bare 404 does not say what is missing, but a listing gets one only for its bucket.
            if not name or name.endswith("/"):
                return failures.no_bucket(bucket)
            if bucket not in self._known_buckets:
                self.call(bucket, "", lambda: self._list_one(bucket))
                self._known_buckets.add(bucket)
        return error

    def _list_one(self, bucket: str) -> None:
        next(self.client.list_blobs(self.bucket(bucket), max_results=1, **library_options()).pages)
