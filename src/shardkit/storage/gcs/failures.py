"""What can go wrong with a request, and what to tell the user."""

from __future__ import annotations

import json

from shardkit.errors import Conflict, NotFound, StorageError
from shardkit.text import printable

SIGN_IN = (
    "Run `gcloud auth application-default login`, or set GOOGLE_APPLICATION_CREDENTIALS to a "
    "credentials file"
)
PUSH_BACK = frozenset({429, 503})
PASSING = frozenset({408, 429, 500, 502, 503, 504})
# The 403s that no role on the bucket cures, by words of their messages.
_BEYOND_ROLES = {
    "scope(s) are not authorized": "This machine's access scopes forbid it: by default a Compute "
    "Engine machine may only read. Give it the cloud-platform scope",
    "serviceusage.services.use": "Ask for roles/serviceusage.serviceUsageConsumer on the project "
    "that pays: that of --billing-project, or else your credentials' quota project",
    "retention policy": "Packing moves and deletes its own files. Pack into a bucket that allows "
    "that, then copy the dataset",
}


class Refused(Exception):
    """The service answered with an error. Never leaves this package."""

    def __init__(self, status: int, message: str) -> None:
        self.status = status
        self.message = printable(" ".join(message.split())[:400]).removesuffix(".")
        super().__init__(f"HTTP {status}: {self.message}" if message else f"HTTP {status}")


class Garbled(Exception):
    """Bytes changed on the way, so another try may do better. Never leaves this package."""


class Unsupported(StorageError):
    """The server lacks this method, as emulators may."""


def refused(status: int, body: bytes) -> Refused:
    """Read an error's message, which is JSON from most methods and plain text from downloads."""
    try:
        return Refused(status, json.loads(body)["error"]["message"])
    except (ValueError, LookupError, TypeError):
        return Refused(status, body.decode(errors="replace"))


def no_bucket(bucket: str) -> StorageError:
    return StorageError(
        f"The bucket gs://{bucket} does not exist. Check its spelling, or create it with "
        f"`gcloud storage buckets create gs://{bucket}`."
    )


def explain(refusal: Refused, bucket: str, name: str, *, anonymous: bool) -> StorageError:
    """Return the error for an answer that another try would not change."""
    url, said = f"gs://{bucket}/{name}", refusal.message.lower()
    if refusal.status == 404 and said.startswith("the specified bucket does not exist"):
        return no_bucket(bucket)
    if refusal.status == 404:
        return NotFound(f"{url} does not exist.")
    if refusal.status == 412:
        return Conflict(f"{url} exists already, or was changed by another process.")
    if refusal.status in (405, 501):
        return Unsupported(f"The server cannot do this to {url} ({refusal}).")
    if refusal.status == 400 and "requester pays" in said:
        return StorageError(
            f"gs://{bucket} is a requester-pays bucket. Name the project that pays with "
            "--billing-project."
        )
    if refusal.status in (401, 403) and anonymous:
        return StorageError(
            f"{url} is not open to anonymous use ({refusal}). Leave out --anonymous. {SIGN_IN}."
        )
    if refusal.status == 401:
        return StorageError(f"The credentials were refused for {url} ({refusal}). {SIGN_IN}.")
    if refusal.status == 403:
        cure = next(
            (cure for words, cure in _BEYOND_ROLES.items() if words in said),
            f"Ask for roles/storage.objectViewer on gs://{bucket} to read, or "
            "roles/storage.objectUser to write",
        )
        return StorageError(f"No permission for {url} ({refusal}). {cure}.")
    return StorageError(f"Cloud Storage refused a request for {url} ({refusal}).")
