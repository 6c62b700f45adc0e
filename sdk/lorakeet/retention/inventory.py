"""Lists the runs and uploads under `<output>/<namespace>`, and tells Lorakeet's files from any others."""

import json
import re
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace

from lorakeet.api.base import Json
from lorakeet.protocol.prune_config import input_uris
from lorakeet.retention.markers import JOB_MARKER, UPLOAD_MARKER, JobMarker
from lorakeet.storage.layout import ADAPTER, MODEL, PREPARED, PUBLISHED, RUN_RECORD, UPLOADS
from lorakeet.storage.store import Entry, Store

DELETING = ".deleting.json"
"""Takes the place of run.json while a run is deleted, so that no job takes what is left for a finished run."""

_FOLDER = re.compile(rf"([a-z0-9][-a-z0-9.]*/(?:{UPLOADS}/)?[0-9a-f]{{16}})/.+", re.DOTALL)
_CHECKPOINT_FILE = re.compile(
    r"checkpoints/step-\d+-[0-9a-f]+/((commit|adapter_config|trained_tokens|node-\d+)\.json|metrics\.jsonl"
    r"|(adapter_model|optimizer|critic|weights|(weights|exp_avg|exp_avg_sq)-\d+-\d+)\.safetensors"
    r"|\.[0-9a-f]{32}\.part)"
)
_RUN_FILE = re.compile(
    r"(run|sweep|thumbnails|\.deleting)\.json|report\.html|chosen-checkpoint\.txt|(metrics|predictions|samples)\.jsonl"
    r"|logs/node-\d+\.jsonl|(endings|usage)/[-a-z0-9]+\.json|evaluations/(base-)?[0-9a-f]+\.json\.gz|reference/part-\d+\.npz"
    r"|prepared/features/[0-9a-f]+\.npz|\.probe-[0-9a-f]{32}|(.*/)?\.[0-9a-f]{32}\.part"
)
_MODEL_FOLDERS = [MODEL, *(f"{MODEL}-{each}" for each in ("bfloat16", "float16", "float32", "default"))]


@dataclass(frozen=True)
class Folder:
    """A run folder or an upload. Names are relative to the namespace's folder."""

    name: str
    entries: list[Entry]
    own: list[Entry] = field(default_factory=list)
    """The files that Lorakeet wrote. Empty for a run whose run.json is missing, damaged or from a newer format."""
    finished: bool = False
    published: bool = False
    half_deleted: bool = False
    models: list[str] = field(default_factory=list)
    """The URIs of the models that the run was trained from. Its adapter is useless without them."""

    @property
    def job(self) -> str:
        return self.name.partition("/")[0]

    @property
    def id(self) -> str:
        return self.name.rpartition("/")[2]

    @property
    def is_upload(self) -> bool:
        return self.name.count("/") == 2

    @property
    def modified(self) -> float:
        return max((each.modified for each in self.entries if not each.name.endswith(DELETING)), default=0)

    @property
    def checkpoints(self) -> list[Entry]:
        return [each for each in self.own if _CHECKPOINT_FILE.fullmatch(each.name, len(self.name) + 1)]


@dataclass(frozen=True)
class LastUse:
    marker: JobMarker
    time: float


@dataclass(frozen=True)
class Inventory:
    uri: str
    folders: list[Folder]
    last_uses: dict[str, LastUse]
    """By job name. A job has none if only an older trainer image ran it."""


def _listed_files(record: Json) -> set[str]:
    listings = {PREPARED: "prepared", ADAPTER: "adapterFiles"} | dict.fromkeys(_MODEL_FOLDERS, "modelFiles")
    return {f"{directory}/{name}" for directory, key in listings.items() for name in record.get(key, {})}


def _read_folder(root: Store, name: str, entries: list[Entry]) -> Folder:
    folder, files = Folder(name, entries), {each.name.removeprefix(f"{name}/"): each for each in entries}
    if folder.is_upload:
        return Folder(name, entries, entries)
    with suppress(ValueError, KeyError, TypeError):
        half_deleted = RUN_RECORD not in files
        record = json.loads(root.read(f"{name}/{DELETING if half_deleted else RUN_RECORD}") or b"")
        if record["formatVersion"] == 1 and record["runId"] == folder.id:
            listed = _listed_files(record)
            own = [
                entry
                for file, entry in files.items()
                if file in listed or _RUN_FILE.fullmatch(file) or _CHECKPOINT_FILE.fullmatch(file)
            ]
            models = input_uris({part: record["spec"][part] for part in ("model", "objective")})
            return Folder(
                name, entries, own, "result" in record and not half_deleted, PUBLISHED in files, half_deleted, models
            )
    return folder


def _read_last_use(root: Store, job: str) -> LastUse | None:
    markers = [each for name in (JOB_MARKER, UPLOAD_MARKER) if (each := root.stat(f"{job}/{name}"))]
    if not markers:
        return None
    marker = JobMarker()
    with suppress(ValueError):
        marker = JobMarker.model_validate_json(root.read(f"{job}/{JOB_MARKER}") or b"")
    return LastUse(marker, max(each.modified for each in markers))


def read_last_uses(root: Store) -> dict[str, LastUse]:
    jobs = root.folders()
    with ThreadPoolExecutor(8) as pool:
        found = pool.map(lambda job: _read_last_use(root, job), jobs)
        return {job: each for job, each in zip(jobs, found, strict=True) if each}


def read_inventory(root: Store) -> Inventory:
    grouped = defaultdict(list)
    for entry in root.entries():
        if match := _FOLDER.fullmatch(entry.name):
            grouped[match[1]].append(entry)
    with ThreadPoolExecutor(8) as pool:
        folders = list(pool.map(lambda item: _read_folder(root, *item), grouped.items()))
    last_uses = read_last_uses(root)
    # Only a folder's name says that it is an upload, so there must also be a sign of its job.
    jobs = {*last_uses, *(each.job for each in folders if each.own and not each.is_upload)}
    return Inventory(root.uri, [each if each.job in jobs else replace(each, own=[]) for each in folders], last_uses)
