"""HTTP on an asyncio loop, so that thousands of delayed requests need no threads."""

import asyncio
import gzip as gzip_module
import random
import socket
import ssl
import threading
from collections import Counter
from contextlib import suppress

from tests.support.gcs_server.api import Api
from tests.support.gcs_server.buckets import Bucket
from tests.support.gcs_server.faults import Faults
from tests.support.gcs_server.messages import Refusal, parse


def environment(url):
    """Return the variables that send Google's libraries to `url` and nowhere else."""
    return {"STORAGE_EMULATOR_HOST": url, "NO_GCE_CHECK": "true", "no_proxy": "127.0.0.1,localhost"}


class GcsServer:
    """Serves from a thread while it is entered. `certificate` is a PEM file, for TLS."""

    def __init__(self, faults=None, *, certificate=None, port=0, keep_log=True):
        self.faults = faults or Faults()
        self.random = random.Random(0)
        self.buckets = {}
        self.log = []  # every Request, in the order of arrival
        self.by_fault = Counter()  # requests, also when no log is kept
        self.before = None  # called with each request before it is carried out
        self.in_flight = self.most_in_flight = 0
        self.api = Api(self)
        self.connections = set()
        self._keep_log = keep_log
        self._injected = []
        self._lock = threading.RLock()
        self._tls = None
        if certificate:
            self._tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            self._tls.load_cert_chain(certificate)
        self._socket = socket.create_server(("127.0.0.1", port))
        self.url = f"http{'s' * bool(certificate)}://127.0.0.1:{self._socket.getsockname()[1]}"

    def __enter__(self):
        self.loop = asyncio.new_event_loop()
        self._listener = self.loop.run_until_complete(
            self.loop.create_server(
                lambda: _Connection(self), sock=self._socket, backlog=2048, ssl=self._tls
            )
        )
        self._thread = threading.Thread(target=self.loop.run_forever, daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_):
        def stop():
            self._listener.close()
            for connection in list(self.connections):
                connection.drop()
            self.loop.call_soon(self.loop.stop)

        self.loop.call_soon_threadsafe(stop)
        self._thread.join()
        self.loop.close()

    def environment(self):
        return environment(self.url)

    def make_bucket(self, name, *, folder=None, **rules):
        """Make or empty a bucket. It starts with the files of `folder`, which never changes."""
        bucket = Bucket(**rules)
        if folder is not None:
            bucket.mount(folder)
        self.buckets[name] = bucket
        return bucket

    def put(self, bucket, name, data, *, gzip=False):
        """Store an object, compressed and marked so if `gzip`, and return its generation."""
        with self._lock:
            target = self.buckets.get(bucket) or self.make_bucket(bucket)
            if gzip:
                return target.put(name, gzip_module.compress(data), "gzip").generation
            return target.put(name, bytes(data)).generation

    def get(self, bucket, name):
        return self.buckets[bucket].objects[name].read()

    def delete(self, bucket, name):
        with self._lock:
            self.buckets[bucket].delete(name)

    def names(self, bucket):
        with self._lock:
            return list(self.buckets[bucket].names())

    def inject(self, fault, when=lambda request: True, *, times=1):
        """Give the next `times` requests that satisfy `when` this fault (see `faults`)."""
        with self._lock:
            self._injected += [(fault, when)] * times

    def answer(self, request):
        """Return the reply, or None if the connection is to drop without one."""
        with self._lock:
            if self._keep_log:
                self.log.append(request)
            if self.before:
                self.before(request)
            request.fault = fault = self._fault(request)
            self.by_fault[fault] += 1
            if fault == "reset":
                reply = None
            elif fault and fault.isdigit():
                reply = Refusal(int(fault), "An injected fault.").reply(request)
            else:
                reply = self.api.answer(request)
            request.body = b""
            if reply:
                request.status, request.sent = reply.status, len(reply.body)
            return None if fault == "lost" else reply

    def _fault(self, request):
        for index, (fault, when) in enumerate(self._injected):
            if when(request):
                del self._injected[index]
                return fault
        if self.faults.capacity and self.in_flight > self.faults.capacity:
            return "429"
        stalling = self.faults.stalled_downloads
        if stalling and request.kind == "media" and self.random.random() < stalling:
            return "stall"
        return self.faults.draw(self.random)


class _Connection(asyncio.Protocol):
    def __init__(self, server):
        self.server = server
        self.buffer = bytearray()
        self.head = None

    def connection_made(self, transport):
        self.transport = transport
        transport.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.server.connections.add(self)

    def connection_lost(self, error):
        self.server.connections.discard(self)

    def drop(self):
        # A forked child may hold this socket too; closing alone would then tell the peer nothing.
        with suppress(OSError, AttributeError):
            self.transport.get_extra_info("socket").shutdown(socket.SHUT_RDWR)
        self.transport.abort()

    def data_received(self, data):
        self.buffer += data
        if self.head is None:
            if (end := self.buffer.find(b"\r\n\r\n")) < 0:
                return
            first, *lines = self.buffer[:end].decode("latin-1").split("\r\n")
            pairs = (line.partition(":") for line in lines)
            self.head = *first.split()[:2], {key.lower(): text.strip() for key, _, text in pairs}
            del self.buffer[: end + 4]
        if len(self.buffer) >= int(self.head[2].get("content-length", 0)):
            request = parse(*self.head, bytes(self.buffer))
            self.head, self.buffer = None, bytearray()
            self._receive(request)

    def _receive(self, request):
        server, faults = self.server, self.server.faults
        due = server.loop.time() + faults.latency + faults.page_latency * (request.kind == "list")
        server.in_flight += 1
        server.most_in_flight = max(server.most_in_flight, server.in_flight)
        server.loop.call_at(due, self._send, request, server.answer(request))

    def _send(self, request, reply):
        self.server.in_flight -= 1
        if reply is None or self.transport.is_closing():
            self.drop()
            return
        headers = "".join(f"{key}: {value}\r\n" for key, value in reply.headers.items())
        head = f"HTTP/1.1 {reply.status} -\r\n{headers}Content-Length: {len(reply.body)}\r\n\r\n"
        if request.fault in ("stall", "cut"):
            self.transport.write(
                head.encode() + reply.body[: len(reply.body) // 2] if reply.body else b""
            )
            if request.fault == "cut":
                self.drop()
        elif request.fault == "trickle":
            self.transport.write(head.encode())
            self._trickle(reply.body)
        else:
            self.transport.write(head.encode() + reply.body)

    def _trickle(self, rest):
        if rest and not self.transport.is_closing():
            self.transport.write(rest[:1])
            self.server.loop.call_later(0.01, self._trickle, rest[1:])
