"""The few S3 calls that the log needs, under one prefix of one bucket."""

import contextlib
import itertools
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from email.utils import parsedate_to_datetime
from typing import Any

import boto3
import msgspec
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from wake_collector.log.checkpoint import CHECKPOINT
from wake_collector.log.errors import LogError

CONNECTIONS = 16
ANYTHING = "*"
"""As the `over` of a put, it sets no condition."""
# Files that are soon superseded would otherwise stay, in every version, for the bucket's whole retention.
SHORT_LOCK = timedelta(days=1)

_SETTINGS = Config(
    connect_timeout=5,
    read_timeout=20,
    retries={"mode": "standard", "max_attempts": 2},
    max_pool_connections=CONNECTIONS,
)
_ABSENT = ("NoSuchKey", "NoSuchVersion")
_CONFLICT = ("PreconditionFailed", "ConditionalRequestConflict", "NoSuchKey")


class Stored(msgspec.Struct, frozen=True):
    """An object read from the bucket. `age` is in seconds, by the server's clock alone."""

    content: bytes
    etag: str
    age: float


class Objects:
    """An S3 client for one log, which turns every failure into a LogError."""

    def __init__(self, url: str) -> None:
        self.url = url
        self._bucket, _, prefix = url.partition("://")[2].partition("/")
        self._prefix = f"{prefix.strip('/')}/".lstrip("/")
        self._lock_mode: str | None = None
        with self._explained("connect to"):
            self._s3 = boto3.Session().client("s3", config=_SETTINGS)

    def get(self, path: str, limit: int, version: str | None = None) -> Stored | None:
        which: dict[str, Any] = {"VersionId": version} if version else {}
        with self._explained(f"read {path} from", _ABSENT):
            reply = self._s3.get_object(Bucket=self._bucket, Key=self._prefix + path, **which)
            now = parsedate_to_datetime(reply["ResponseMetadata"]["HTTPHeaders"]["date"])
            with contextlib.closing(reply["Body"]) as body:
                # Only a read to the end notices a broken transfer, which must not pass for a changed file.
                content = body.read(limit + 1 if reply["ContentLength"] > limit else None)
            return Stored(content, reply["ETag"], (now - reply["LastModified"]).total_seconds())
        return None

    def put(self, path: str, content: bytes, *, over: str | None, short_lived: bool = False) -> str | None:
        """Writes only over the ETag `over`, or only where nothing is. Returns the new ETag, or None on a conflict."""
        options: dict[str, Any] = _headers(path)
        if over != ANYTHING:
            options |= {"IfMatch": over} if over else {"IfNoneMatch": "*"}
        if short_lived and self._lock_mode:
            options |= {"ObjectLockMode": self._lock_mode, "ObjectLockRetainUntilDate": datetime.now(UTC) + SHORT_LOCK}
        with self._explained(f"write {path} to", _CONFLICT):
            return self._s3.put_object(Bucket=self._bucket, Key=self._prefix + path, Body=content, **options)["ETag"]
        return None

    def files(self, prefix: str) -> Iterator[tuple[str, int, float]]:
        """Each path that has a version, hidden or not, with the size and the time of its newest."""
        for path, (newest, *_) in self._versions_by_path(prefix):
            yield path, newest["Size"], newest["LastModified"].timestamp()

    def destroy(self, path: str) -> bool:
        """Deletes every version and delete marker. False if object lock keeps a version."""
        key = self._prefix + path
        with self._explained(f"delete {path} from"):
            pages = list(self._pages(path))
            found = [each for page in pages for kind in ("Versions", "DeleteMarkers") for each in page.get(kind, ())]
            deleted = [self._delete_version(key, each["VersionId"]) for each in found if each["Key"] == key]
        return all(deleted)

    def history(self, prefix: str, *, after: str = "") -> Iterator[tuple[str, list[str]]]:
        """Each path in order, hidden by a delete marker or not, with the ids of its versions from newest to oldest."""
        start: dict[str, Any] = {"KeyMarker": self._prefix + after} if after else {}
        for path, versions in self._versions_by_path(prefix, PaginationConfig={"PageSize": 20}, **start):
            yield path, [version["VersionId"] for version in versions]

    def hide(self, prefix: str) -> None:
        """Puts delete markers, which let the bucket's lifecycle rule remove the files once their lock has ended."""
        with self._explained(f"delete {prefix} from"):
            if files := self._s3.list_objects_v2(Bucket=self._bucket, Prefix=self._prefix + prefix).get("Contents"):
                self._s3.delete_objects(Bucket=self._bucket, Delete={"Objects": [{"Key": f["Key"]} for f in files]})

    def read_lock_mode(self) -> bool:
        """Whether the bucket locks each new object by itself."""
        with self._explained("read the object lock settings of", ("ObjectLockConfigurationNotFoundError",)):
            settings = self._s3.get_object_lock_configuration(Bucket=self._bucket)["ObjectLockConfiguration"]
            self._lock_mode = settings.get("Rule", {}).get("DefaultRetention", {}).get("Mode")
        return self._lock_mode is not None

    def _versions_by_path(self, prefix: str, **options: Any) -> Iterator[tuple[str, list[Any]]]:
        with self._explained(f"list {prefix} in"):
            versions = (version for page in self._pages(prefix, **options) for version in page.get("Versions", ()))
            for key, group in itertools.groupby(versions, lambda version: version["Key"]):
                yield key.removeprefix(self._prefix), list(group)

    def _pages(self, prefix: str, **options: Any) -> Iterator[Any]:
        paginator = self._s3.get_paginator("list_object_versions")
        return iter(paginator.paginate(Bucket=self._bucket, Prefix=self._prefix + prefix, **options))

    def _delete_version(self, key: str, version: str) -> bool:
        try:
            self._s3.delete_object(Bucket=self._bucket, Key=key, VersionId=version)
        except ClientError as error:
            # A lock and a lack of permission have the same code. AWS names the lock in its message, and others don't.
            if "object lock" in str(error).lower() or self._is_locked(key, version):
                return False
            raise
        return True

    def _is_locked(self, key: str, version: str) -> bool:
        with contextlib.suppress(ClientError):
            head = self._s3.head_object(Bucket=self._bucket, Key=key, VersionId=version)
            until = head.get("ObjectLockRetainUntilDate")
            return head.get("ObjectLockLegalHoldStatus") == "ON" or (until is not None and until > datetime.now(UTC))
        return False

    @contextlib.contextmanager
    def _explained(self, action: str, expected: tuple[str, ...] = ()) -> Iterator[None]:
        try:
            yield
        except ClientError as error:
            detail = error.response.get("Error", {})
            if detail.get("Code") not in expected:
                raise LogError(f"can't {action} {self.url}: {detail.get('Code')}: {detail.get('Message')}") from None
        except (BotoCoreError, ValueError) as error:
            raise LogError(f"can't {action} {self.url}: {error}") from None


def _headers(path: str) -> dict[str, Any]:
    """What tlog-tiles asks of a server. Neither says `public`, since the log holds all that agents said."""
    is_immutable = path.startswith(("tile/", "payload/"))
    return {
        "ContentType": "text/plain; charset=utf-8" if path == CHECKPOINT else "application/octet-stream",
        "CacheControl": "max-age=31536000, immutable" if is_immutable else "no-cache",
    }
