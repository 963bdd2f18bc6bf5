"""Keep-alive connections for objects' bytes, at a fraction of the client library's CPU cost."""

from __future__ import annotations

import base64
import io
import os
import socket
import ssl
import threading
import time
import weakref
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from http.client import HTTPConnection, HTTPMessage, HTTPResponse, HTTPSConnection
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import requests.adapters
import requests.utils

from shardkit.errors import StorageError

CONNECT_SECONDS = 5.0
STALL_SECONDS = 30.0
_LEAST_BYTES_A_SECOND = 1000  # over each STALL_SECONDS; a slower reply counts as stalled
_IDLE_SECONDS = 60.0  # a NAT gateway forgets an idle connection without telling either end
_SEND_BYTES = 1 << 20


class Response(NamedTuple):
    status: int
    headers: HTTPMessage
    body: bytes


class Line:
    """Lets another thread see when a request last got a byte, and cut it off."""

    def __init__(self) -> None:
        self.began = self.heard_at = time.monotonic()
        self.longest_silence = 0.0  # in seconds, the wait for the first byte included
        self._is_cut = False
        self._socket: socket.socket | None = None
        self._lock = threading.Lock()

    def heard(self) -> None:
        now = time.monotonic()
        self.longest_silence = max(self.longest_silence, now - self.heard_at)
        self.heard_at = now

    def cut(self) -> None:
        """Make the request raise an OSError or HTTPException soon, unless it has ended."""
        with self._lock, suppress(OSError):
            self._is_cut = True
            if self._socket:
                # Below TLS, whose state belongs to the thread that reads.
                socket.socket.shutdown(self._socket, socket.SHUT_RDWR)

    def raise_if_cut(self) -> None:
        if self._is_cut:
            raise ConnectionAbortedError("another request was answered first")

    @contextmanager
    def over(self, connected: socket.socket) -> Iterator[None]:
        self._socket = connected
        try:
            self.raise_if_cut()
            yield
        finally:
            with self._lock:  # after this, the connection may serve another request
                self._socket = None
        self.raise_if_cut()  # or a reply that was cut short might pass for a whole one


class Connections:
    """Uses the proxy and certificate authorities that `requests`, and so the library, would."""

    def __init__(self, endpoint: str, session: requests.Session) -> None:
        settings = session.merge_environment_settings(endpoint, {}, None, None, None)
        url = urlsplit(endpoint)
        self._host = url.netloc
        self._tls = _context(settings["verify"]) if url.scheme == "https" else None
        self._idle: deque[tuple[HTTPConnection, float]] = deque()
        weakref.finalize(self, _close_all, self._idle)
        self._proxy = ""
        self._proxy_headers = {}
        if proxy := requests.utils.select_proxy(endpoint, settings["proxies"]):
            proxy = requests.utils.prepend_scheme_if_needed(proxy, "http")
            if not proxy.startswith("http://"):
                raise StorageError("Only http:// proxies are supported. Change HTTPS_PROXY.")
            self._proxy = urlsplit(proxy).netloc.rpartition("@")[2]
            if any(login := requests.utils.get_auth_from_url(proxy)):
                secret = base64.b64encode(":".join(login).encode()).decode()
                self._proxy_headers["Proxy-Authorization"] = f"Basic {secret}"

    def request(
        self,
        method: str,
        path: str,
        headers: Mapping[str, str],
        body: memoryview | None = None,
        line: Line | None = None,
    ) -> Response:
        """Send a request that is safe to repeat. Raises OSError or HTTPException."""
        if self._proxy and not self._tls:
            path, headers = f"http://{self._host}{path}", {**headers, **self._proxy_headers}
        line = line or Line()
        if connection := self._reuse():
            try:
                return self._exchange(connection, method, path, headers, body, line)
            except (ConnectionError, ssl.SSLEOFError):
                pass  # the server closed it while it lay idle, and perhaps all the others too
        line.raise_if_cut()
        return self._exchange(self._connect(), method, path, headers, body, line)

    def _reuse(self) -> HTTPConnection | None:
        while True:
            try:
                connection, since = self._idle.pop()
            except IndexError:
                return None
            if time.monotonic() - since < _IDLE_SECONDS:
                return connection
            connection.close()

    def _connect(self) -> HTTPConnection:
        host = self._proxy or self._host
        connection: HTTPConnection
        if self._tls:
            port = None if urlsplit(f"//{host}").port else 80 if self._proxy else 443
            connection = HTTPSConnection(host, port, timeout=CONNECT_SECONDS, context=self._tls)
            if self._proxy:
                connection.set_tunnel(self._host, headers=self._proxy_headers)
        else:
            connection = HTTPConnection(host, timeout=CONNECT_SECONDS)
        try:
            connection.connect()
        except BaseException:
            connection.close()
            raise
        connection.sock.settimeout(STALL_SECONDS)
        return connection

    def _exchange(
        self,
        connection: HTTPConnection,
        method: str,
        path: str,
        headers: Mapping[str, str],
        body: memoryview | None,
        line: Line,
    ) -> Response:
        pieces = None
        if body:
            # The time-out covers a whole send. In pieces, a slow link does not look stalled.
            pieces = (body[at : at + _SEND_BYTES] for at in range(0, len(body), _SEND_BYTES))
            headers = {**headers, "Content-Length": str(len(body))}
        connection.response_class = partial(_BoundedResponse, line=line)  # type: ignore[assignment]
        try:
            with line.over(connection.sock):
                connection.request(method, path, pieces, headers)
                reply = connection.getresponse()
                response = Response(reply.status, reply.headers, reply.read())
        except BaseException:
            connection.close()
            raise
        if not reply.will_close:
            self._idle.append((connection, time.monotonic()))
        return response

    def close(self) -> None:
        _close_all(self._idle)


class _BoundedResponse(HTTPResponse):
    """A reply that times out if it trickles. A socket's time-out starts anew with every byte."""

    def __init__(self, *arguments: Any, line: Line | None = None, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.fp = io.BufferedReader(_PacedStream(self.fp.detach(), line or Line()))


class _PacedStream(io.RawIOBase):
    def __init__(self, raw: Any, line: Line) -> None:
        self._raw, self._line = raw, line
        self._since, self._received = time.monotonic(), 0

    def readinto(self, buffer: Any) -> int:
        if (now := time.monotonic()) - self._since > STALL_SECONDS:
            if self._received < _LEAST_BYTES_A_SECOND * STALL_SECONDS:
                raise TimeoutError(f"only {self._received:,} bytes in {now - self._since:.0f} s")
            self._since, self._received = now, 0
        count: int = self._raw.readinto(buffer)
        self._received += count
        self._line.heard()
        return count

    def readable(self) -> bool:
        return True

    def close(self) -> None:
        self._raw.close()
        super().close()


class _BoundedAdapter(requests.adapters.HTTPAdapter):  # type: ignore[misc]
    def cert_verify(self, pool: Any, *arguments: Any) -> None:
        """Called before each request with urllib3's pool, be it direct or through a proxy."""
        super().cert_verify(pool, *arguments)
        if (kind := pool.ConnectionCls).response_class is not _BoundedResponse:
            pool.ConnectionCls = type(kind.__name__, (kind,), {"response_class": _BoundedResponse})


def bound_replies(session: requests.Session, connections: int) -> requests.Session:
    """Make the requests that Google's libraries send through `session` time out on a trickle."""
    for scheme in ("http://", "https://"):
        session.mount(scheme, _BoundedAdapter(pool_maxsize=connections))
    return session


def _close_all(idle: deque[tuple[HTTPConnection, float]]) -> None:
    with suppress(IndexError):  # another thread may take the last
        while True:
            idle.pop()[0].close()


def _context(verify: bool | str) -> ssl.SSLContext:
    authorities = verify if isinstance(verify, str) else requests.utils.DEFAULT_CA_BUNDLE_PATH
    try:
        if os.path.isdir(authorities):
            return ssl.create_default_context(capath=authorities)
        return ssl.create_default_context(cafile=authorities)
    except OSError as error:
        raise StorageError(
            f"Cannot load the certificates in {authorities}: {error}. Check REQUESTS_CA_BUNDLE."
        ) from error
