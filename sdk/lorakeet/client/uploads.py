"""Uploads a manifest's local files for pods to read. Names are content hashes, so unchanged files cause no restart."""

import base64
import glob
import gzip
import os
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

from lorakeet.api.base import API_VERSION
from lorakeet.api.job import FineTuneJob
from lorakeet.api.reasons import JobError, Reason
from lorakeet.api.spec import Spec
from lorakeet.api.spec_data import Source
from lorakeet.api.spec_hash import fingerprint
from lorakeet.api.sweep import Resource
from lorakeet.api.uris import IMAGE_SUFFIXES, is_bucket, is_repository, join_uri, parse_uri
from lorakeet.client.classes import class_of
from lorakeet.client.credentials import access_request, using_job_bucket
from lorakeet.kube import ApiError, Kube
from lorakeet.local.config import with_absolute_paths
from lorakeet.local.data_format import named_images
from lorakeet.manifest import Manifest
from lorakeet.retention.markers import uploading, wait_for_locks
from lorakeet.storage.layout import UPLOADS
from lorakeet.storage.store import digest_file

_CONFIG_MAP_BYTES = 1_000_000
_REMEDY = "Upload to a URI that the job can read, with --upload-to s3://bucket/folder."


def _expand_path(path: Path) -> tuple[Path, list[Path], str]:
    """Expands a file, folder or glob. Returns the root folder, the files, and `path` relative to that root."""
    if path.is_file():
        return path.parent, [path], path.name
    root = next(each for each in (path, *path.parents) if each.is_dir())
    pattern = "" if root == path else path.relative_to(root).as_posix()
    names = glob.glob(pattern or "**", root_dir=root, recursive=True)  # noqa: PTH207 - it skips hidden files
    if not (files := sorted(root / name for name in names if (root / name).is_file())):
        raise JobError(Reason.NOT_FOUND, f"{path} does not exist, or holds no file. Check its name.")
    return root, files, pattern


def _sources_at(spec: Spec, uri: str) -> list[Source]:
    return [each for each in spec.inputs if isinstance(each, Source) and each.uri == uri]


def _images_beside(spec: Spec, uri: str, files: list[Path]) -> list[Path]:
    """Returns the images that the source at `uri` names, and that are not among its `files` already."""
    tables = [file for file in files if file.suffix.lower() not in IMAGE_SUFFIXES]
    return sorted(
        {image for source in _sources_at(spec, uri) for image in named_images(spec, source, tables)} - set(files)
    )


class Uploader:
    def __init__(self, kube: Kube, job: FineTuneJob, upload_to: str | None, log: Callable[[str], None]) -> None:
        self._kube, self._job, self._upload_to, self._log = kube, job, upload_to, log
        self._config_maps: list[str] = []

    def upload(self, manifest: Manifest) -> FineTuneJob:
        """Uploads the job's local files, and returns the job with URIs instead of local paths."""
        job = with_absolute_paths(self._job, manifest)
        output = job.spec.output
        if local := [uri for uri in (output.uri, output.publish_uri) if uri and not parse_uri(uri).scheme]:
            raise JobError(Reason.INVALID_SPEC, f"A cluster cannot write to {local[0]}. Use a bucket or pvc://.")
        if self._upload_to and not is_bucket(self._upload_to):
            raise JobError(Reason.INVALID_SPEC, f"{self._upload_to} is not in a bucket. {_REMEDY}")
        return job.replace(spec=job.spec.with_uris(partial(self._upload_if_local, job.spec)))

    def _upload_if_local(self, spec: Spec, uri: str, is_model: bool) -> tuple[str, str | None]:
        """Uploads `uri` if it is a local path. Returns the URI to use, and the Secret needed to read an upload."""
        if parse_uri(uri).scheme or (is_model and is_repository(uri.rstrip("/"))):
            return uri, None
        root, files, pattern = _expand_path(Path(uri))
        images = [] if is_model else _images_beside(spec, uri, files)
        if images:  # The rows name them by relative paths, so the upload starts at a folder that holds them all.
            top = Path(os.path.commonpath([root, *images]))
            root, files, pattern = top, [*files, *images], (root.relative_to(top) / pattern).as_posix()
        names = [file.relative_to(root).as_posix() for file in files]
        digest = fingerprint([[name, digest_file(file).sha256] for name, file in zip(names, files, strict=True)])
        if not (upload_to := self._upload_to or self._default_upload_uri()):
            if images and any(each.columns.image for each in _sources_at(spec, uri)):  # Else the model may ignore them.
                raise JobError(Reason.INVALID_SPEC, f"The images of {uri} do not fit in a ConfigMap. {_REMEDY}")
            return self._to_config_map(Path(uri), digest), None
        target = join_uri(upload_to, digest)
        with using_job_bucket(self._kube, self._job, target, must_match_job=True) as store, self._in_use(target):
            existing = {entry.name: entry.size for entry in store.entries()}
            missing = {
                name: file for name, file in zip(names, files, strict=True) if existing.get(name) != file.stat().st_size
            }
            pictures = {name: file for name, file in missing.items() if file.suffix.lower() in IMAGE_SUFFIXES}
            if pictures:
                self._log(f"Uploading {len(pictures):,} images to {store.uri} at {store.endpoint}")
                with ThreadPoolExecutor(8) as pool:
                    list(pool.map(store.upload, pictures.values(), pictures))
            for name in (name for name in missing if name not in pictures):
                self._log(f"Uploading {missing[name]} to {store.uri_of(name)} at {store.endpoint}")
                store.upload(missing[name], name)
        return store.uri_of(pattern), self._job.spec.output.credentials_secret

    @contextmanager
    def _in_use(self, uri: str) -> Iterator[None]:
        """Keeps a clean-up from deleting this job's uploads, which no job names yet."""
        with ExitStack() as stack:
            if not self._upload_to:
                root, name, *_ = uri.rsplit("/", 3)
                # The user's keys may cover only the uploads.
                with suppress(JobError), using_job_bucket(self._kube, self._job, root) as store:
                    stack.enter_context(uploading(store, name))
                    wait_for_locks(store, [uri], lambda: self._log("Waiting for a clean-up of the output to end"))
            yield

    def _default_upload_uri(self) -> str | None:
        """Returns a folder under the job's output bucket, which the job may read whatever its class's limits are."""
        output, metadata = self._job.spec.output.uri, self._job.metadata
        if not output and (job_class := class_of(self._kube, self._job)) and job_class.output:
            output = job_class.output.uri
        if not (output and is_bucket(output)):
            return None
        return join_uri(output, metadata.namespace, metadata.name, UPLOADS)

    def _to_config_map(self, file: Path, digest: str) -> str:
        if not file.is_file() or file.stat().st_size > 50 * _CONFIG_MAP_BYTES:
            raise JobError(Reason.INVALID_SPEC, f"{file} does not fit in a ConfigMap. {_REMEDY}")
        content, key = file.read_bytes(), "file" + re.sub(r"[^-.\w]", "", "".join(file.suffixes[-2:]), flags=re.ASCII)
        if len(content) > _CONFIG_MAP_BYTES and not key.endswith(".gz"):
            content, key = gzip.compress(content, mtime=0), f"{key}.gz"
        if len(content) > _CONFIG_MAP_BYTES:
            raise JobError(Reason.INVALID_SPEC, f"{file} does not fit in a ConfigMap. {_REMEDY}")
        name = f"{self._job.metadata.name[:200].rstrip('-.')}-{digest}"
        metadata = {"name": name, "namespace": self._job.metadata.namespace}
        data = {key: base64.b64encode(content).decode()}
        try:
            if self._kube.create({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "binaryData": data}):
                self._log(f"Uploaded {file} as ConfigMap {name}")
        except ApiError as error:
            if error.status != 403:
                raise
            commands = access_request(metadata["namespace"], "upload-data", "--verb=create,patch --resource=configmaps")
            message = f"You may not create a ConfigMap for {file}. {_REMEDY} Or ask an administrator for:\n{commands}"
            raise JobError(Reason.ACCESS_DENIED, message) from None
        self._config_maps.append(name)
        return f"configmap://{name}/{key}"

    def set_owner(self, job: Resource) -> None:
        """Makes the job own the uploaded ConfigMaps, so that they are garbage-collected with it."""
        owner = {"apiVersion": API_VERSION, "kind": job.kind, "name": job.metadata.name, "uid": job.metadata.uid}
        for name in self._config_maps:
            self._kube.patch("ConfigMap", job.metadata.namespace, name, {"metadata": {"ownerReferences": [owner]}})
