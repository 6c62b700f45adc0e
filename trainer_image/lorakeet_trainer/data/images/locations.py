"""Reads an image from the source that a row gives, within the limits of the job's class."""

import base64
import posixpath
import re
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from threading import Lock
from urllib.parse import unquote, urljoin, urlsplit

from lorakeet.api.class_limits import is_within
from lorakeet.api.reasons import JobError, Reason
from lorakeet.api.spec_data import Source
from lorakeet.api.uris import is_bucket, parse_uri, without_query
from lorakeet.protocol.trainer_config import TrainerConfig
from lorakeet.storage.retry import with_retries
from lorakeet.storage.store import Store
from lorakeet_trainer.data import limits
from lorakeet_trainer.data.row_formats.image_parts import is_binary, is_embedded
from lorakeet_trainer.data.types import ImageError
from lorakeet_trainer.storage.https import download
from lorakeet_trainer.storage.open_store import open_hub, open_store

_TOO_LARGE = f"is larger than {limits.IMAGE_BYTES >> 20} MiB; scale it down"
_MAX_PATH_CHARACTERS = 4096


def embedded_bytes(source: str) -> bytes:
    if is_binary(source):
        with suppress(UnicodeError):
            return source.encode(errors="surrogateescape")
    header, _, text = source.rpartition(",")
    if header.endswith(";base64") or not header:
        with suppress(ValueError):
            return base64.urlsafe_b64decode(unquote(text) + "==")
    raise ImageError("is not valid base64; write data:image/png;base64,...")


def _shown(uri: str) -> str:
    """A signed URL's query is a secret."""
    return uri.partition("?")[0]


def describe(source: str) -> str:
    return "an embedded image" if is_embedded(source) else f"the image {_shown(source)[:200]!r}"


class ImageReader:
    """Reads the images of one data source, with that source's credentials. Several threads may use it."""

    def __init__(self, config: TrainerConfig, source: Source, commit: str | None, scratch: Path) -> None:
        self._config, self._source, self._commit, self._scratch = config, source, commit, scratch
        self._lock = Lock()
        self._store: Callable[[str], Store] = lru_cache(maxsize=64)(self._open)

    def read(self, source: str, data_uri: str) -> tuple[bytes, str]:
        """Returns the file's content and name. `data_uri` is the data file's, to which a path is relative."""
        if is_embedded(source):
            return embedded_bytes(source), ""
        try:
            uri = self._resolve(source, data_uri)
            urlsplit(uri if uri.startswith("https://") else "")
        except ValueError:
            raise ImageError("is not a valid URL") from None
        self._check_limits(uri, data_uri)
        try:
            return self._fetch(uri), without_query(uri)
        except JobError as error:
            message = error.message.replace(query, "") if (query := uri[len(_shown(uri)) :]) else error.message
            # A web server's refusal concerns one image, but a bucket's concerns the job's credentials.
            is_refused = error.reason is Reason.ACCESS_DENIED and uri.startswith("https://")
            if error.reason is Reason.NOT_FOUND or is_refused:
                raise ImageError(f"cannot be read: {message.rstrip('.')}") from None
            if error.reason is Reason.INVALID_DATA:
                raise ImageError(_TOO_LARGE) from None
            if error.reason is Reason.STORAGE_UNAVAILABLE and uri.startswith("https://"):
                message += ". If its host is gone, remove the row: data.onInvalidRow skips no row for an outage."
            raise JobError(error.reason, message) from None

    def _resolve(self, source: str, data_uri: str) -> str:
        if len(source) > _MAX_PATH_CHARACTERS or re.search(r"[\x00-\x1f\ud800-\udfff]", source):
            raise ImageError("is not a valid path or URI")
        if source.startswith("file://"):
            source = unquote(source.removeprefix("file://"))
        if scheme := parse_uri(source).scheme:
            if scheme not in ("https", "pvc", "configmap", "hf") and not is_bucket(source):
                raise ImageError("must be at https://, in a bucket, or at a path relative to the data file")
            return source.replace("hf://datasets/", "hf://", 1)
        path, data = source.replace("\\", "/"), parse_uri(data_uri)  # Tables from Windows have backslashes.
        if data.scheme == "https":
            return urljoin(data_uri, path)
        joined = posixpath.normpath(posixpath.join(posixpath.dirname(data.path), path))
        if not data.scheme:
            return joined
        if re.match(r"/|\.\.?(/|$)|[A-Za-z]:/", path if ":" in path else joined):
            raise ImageError(f"is outside {data.scheme}://{data.root}; give a path relative to the data file")
        return f"{data.scheme}://{data.root}/{joined}"

    def _check_limits(self, uri: str, data_uri: str) -> None:
        config, location, data = self._config, parse_uri(uri), parse_uri(data_uri)
        if location.scheme == "https":
            if config.limits and not config.limits.allows_host(uri):
                raise JobError(Reason.NOT_ALLOWED, f"The host of {without_query(uri)} is not in limits.httpsHosts.")
            return
        if location.scheme and (".." in location.path.split("/") or not location.path):
            raise ImageError("is not a file's URI")
        prefixes = config.readable_prefixes
        if prefixes is None and config.limits:  # An older operator sends only these.
            prefixes = config.limits.prefixes(writing=False)
        if prefixes is not None and not any(is_within(uri, prefix) for prefix in prefixes):
            raise JobError(Reason.NOT_ALLOWED, f"{_shown(uri)} is outside limits.uriPrefixes and readOnlyPrefixes.")
        # A pod has the volume, the credentials and the endpoint of its data file, and of nothing else that a row names.
        if is_bucket(uri):
            if not config.local and location.scheme != data.scheme:
                raise ImageError(f"is in {location.scheme}://, so the data file must be too")
        elif (location.scheme, location.root) != (data.scheme, data.root):
            raise ImageError("must be on the same volume or in the same repository as the data file")

    def _open(self, folder: str) -> Store:
        return open_store(self._config, folder, self._source.credentials_secret)

    def _fetch(self, uri: str) -> bytes:
        config, location = self._config, parse_uri(uri)
        if location.scheme == "https":
            self._scratch.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self._scratch) as folder:
                arguments = uri, Path(folder, "image"), limits.IMAGE_BYTES, config.limits
                return with_retries(
                    lambda: download(*arguments, redact=False), config.timeouts.storage_seconds
                ).read_bytes()
        if location.scheme == "hf":
            hub, commit = open_hub(config, location.root, self._source.credentials_secret, "dataset"), str(self._commit)
            with (hub.fetch(commit, [location.path]) / location.path).open("rb") as file:
                content = file.read(limits.IMAGE_BYTES + 1)
        else:
            root = f"{location.scheme}://{location.root}" if location.scheme else posixpath.dirname(uri) or "."
            name = location.path if location.scheme else posixpath.basename(uri)
            with self._lock:
                store = self._store(root)
            if not (entry := store.stat(name)):
                raise ImageError(f"does not exist at {_shown(uri)}; a path is relative to the data file")
            if entry.size > limits.IMAGE_BYTES:
                raise ImageError(_TOO_LARGE)
            content = store.read(name) or b""
        if len(content) > limits.IMAGE_BYTES:
            raise ImageError(_TOO_LARGE)
        return content
