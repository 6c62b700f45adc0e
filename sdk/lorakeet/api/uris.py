"""Parsing and validation of URIs. Paths are taken literally, and never percent-decoded."""

import re
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from lorakeet.api.base import DNS_NAME, Rule

BUCKET_SCHEMES = ("s3", "gs", "az")
IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif")

_PATH = r"(/[^\x00-\x1f]*)?"
_REPOSITORY = r"[A-Za-z0-9][-A-Za-z0-9._]*/[A-Za-z0-9][-A-Za-z0-9._]*"
_BUCKET = rf"(s3|gs|az)://[A-Za-z0-9][-A-Za-z0-9._]*{_PATH}"
_PVC = rf"pvc://{DNS_NAME}{_PATH}"
_CONFIG_MAP = rf"configmap://{DNS_NAME}{_PATH}"
_HTTPS = r"https://[-A-Za-z0-9.]+(:[0-9]+)?([/?][^\x00-\x1f]*)?"
_IMAGE_NAME = r"[a-z0-9]+(([._]|__|-+)[a-z0-9]+)*"
_IMAGE = rf"oci://[a-z0-9][-a-z0-9.]*(:[0-9]+)?(/{_IMAGE_NAME})+:[A-Za-z0-9_][-A-Za-z0-9_.]*"
_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://([^/]*)/?(.*)", re.DOTALL)


@dataclass(frozen=True)
class Location:
    """A parsed URI. `root` is the bucket, PVC, ConfigMap or repository. A local path has an empty scheme."""

    scheme: str
    root: str
    path: str


def parse_uri(uri: str) -> Location:
    match = _SCHEME.fullmatch(uri)
    if not match:
        return Location("", "", uri)
    scheme, root, path = match.groups()
    if scheme == "hf":
        name, _, path = path.partition("/")
        root = f"{root}/{name}"
    return Location(scheme, root, path.strip("/"))


def is_bucket(uri: str) -> bool:
    """Whether `uri` is in S3, Google Cloud Storage or Azure Blob Storage."""
    return parse_uri(uri).scheme in BUCKET_SCHEMES


def without_tag(uri: str) -> str:
    return uri.rpartition(":")[0] if uri.startswith("oci://") else uri


def is_repository(text: str) -> bool:
    """Whether `text` could be a bare `org/name` on the Hugging Face Hub."""
    return re.fullmatch(_REPOSITORY, text) is not None


def without_query(uri: str) -> str:
    """Removes an https:// URI's query before it is shown or stored, because a signed URL's query is a secret."""
    return uri.partition("?")[0] if uri.startswith("https://") else uri


def join_uri(uri: str, *parts: str) -> str:
    return "/".join([uri.rstrip("/"), *parts])


def _one_of(forms: list[str], message: str) -> Rule:
    pattern = "|".join(forms)
    # A local path is meaningless on a cluster, so the Python check accepts one but the CEL rule does not.
    return Rule(
        f"self.matches(r'^({pattern})$')",
        lambda uri: not parse_uri(uri).scheme or re.fullmatch(pattern, uri),
        message,
    )


_DOTS = r"/\.\.?(/|$)"
_Uri = Annotated[
    str,
    Field(min_length=1, max_length=1024),
    Rule(
        f"!self.matches(r'{_DOTS}')",
        lambda uri: not parse_uri(uri).scheme or not re.search(_DOTS, uri),
        "must not have '.' or '..' as a folder",
    ),
]
ModelUri = Annotated[
    _Uri,
    _one_of(
        [f"(hf://)?{_REPOSITORY}/?", _BUCKET, _PVC],
        "must be hf://org/name (gpt2 is hf://openai-community/gpt2), s3://bucket/folder (or gs:// or az://) "
        "or pvc://name/folder",
    ),
]
DataUri = Annotated[
    _Uri,
    _one_of(
        [_BUCKET, _PVC, _CONFIG_MAP, f"hf://{_REPOSITORY}{_PATH}", _HTTPS],
        "must be s3://bucket/key (or gs:// or az://), pvc://name/path, configmap://name/key, hf://org/name "
        "or https://host/path",
    ),
]
OutputUri = Annotated[
    _Uri,
    Field(max_length=512),
    _one_of([_BUCKET, _PVC], "must be s3://bucket/folder (or gs:// or az://) or pvc://name/folder"),
]
PublishUri = Annotated[
    _Uri,
    Field(max_length=512),
    _one_of(
        [_BUCKET, _PVC, _IMAGE, f"hf://{_REPOSITORY}"],
        "must be s3://bucket/folder (or gs:// or az://), pvc://name/folder, hf://org/name, "
        "or oci://registry/name:tag with a lowercase name",
    ),
]
