"""Opens a run folder, and reads, writes and verifies its files. docs/architecture.md shows the layout."""

import json
import re
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from lorakeet.api.reasons import JobError, Reason
from lorakeet.api.sweep_status import Trial
from lorakeet.api.uris import join_uri
from lorakeet.protocol.trainer_config import TrainerConfig
from lorakeet.storage.layout import METRICS as METRICS
from lorakeet.storage.layout import PREPARED, RUN_RECORD
from lorakeet.storage.store import FileDigest, Store, digest_file, private_copy
from lorakeet_trainer.runs.record import FORMAT_VERSION, RunRecord
from lorakeet_trainer.storage.open_store import open_store

REFERENCE = "reference"
FEATURES = f"{PREPARED}/features"
SAMPLES = "samples.jsonl"
DECODER = "decoder.json"  # The tokenizer JSON that decodes the tokens. It is one of the prepared files.
MAX_SEARCHED_RUNS = 50


class DamagedError(Exception):
    """A stored file is missing or does not match its digest."""


def open_run_folder(config: TrainerConfig, run_id: str) -> Store:
    output = config.pins.output if config.pins else config.output
    uri = join_uri(output, config.namespace, config.name, run_id)
    return open_store(config, uri, config.spec.output.credentials_secret, writing=True)


def open_trial_folder(config: TrainerConfig, trial: Trial) -> Store | None:
    """Opens the run folder of another trial of the job's sweep, if that trial has a run."""
    if trial.name == config.name or not trial.run_id:
        return None
    return open_run_folder(config.replace(name=trial.name), trial.run_id)


def stored_run_ids(config: TrainerConfig) -> Iterator[str]:
    """Yields the ids of the job's run folders, as far as they can be listed."""
    with suppress(JobError):
        yield from (name for name in open_run_folder(config, "").folders() if re.fullmatch("[0-9a-f]{16}", name))


def check_writable(folder: Store) -> None:
    name = f".probe-{uuid.uuid4().hex}"
    folder.write(name, b"")
    folder.delete(name)


def read_record(folder: Store) -> RunRecord | None:
    if (text := folder.read(RUN_RECORD)) is None:
        return None
    try:
        version = json.loads(text)["formatVersion"]
        if version <= FORMAT_VERSION:
            return RunRecord.model_validate_json(text)
        problem = f"has format {version}, and this trainer reads up to {FORMAT_VERSION}. Use a newer image."
    except (ValueError, KeyError, TypeError):
        problem = "is damaged. Delete that file to have it recreated; checkpoints are kept."
    raise JobError(Reason.INPUT_CHANGED, f"{folder.uri_of(RUN_RECORD)} {problem}")


def dump_record(record: RunRecord) -> bytes:
    return record.model_dump_json(indent=1, exclude_none=True).encode()


def upload_files(folder: Store, directory: str, source: Path, files: dict[str, FileDigest]) -> None:
    for name in files:
        folder.upload(source / name, f"{directory}/{name}")


def has_files(folder: Store, directory: str, files: dict[str, FileDigest]) -> bool:
    """Whether all `files` exist with the right size. This needs no download."""
    sizes = {entry.name: entry.size for entry in folder.entries(directory)}
    return all(sizes.get(f"{directory}/{name}") == file.size for name, file in files.items())


def are_intact(folder: Store, directory: str, files: dict[str, FileDigest]) -> bool:
    """Whether all `files` exist with the right digest. This reads every byte."""
    if not has_files(folder, directory, files):
        return False
    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(lambda name: folder.digest(f"{directory}/{name}"), files)) == list(files.values())


def fetch_verified(
    folder: Store, directory: str, files: dict[str, FileDigest], scratch: Path, *, copy: bool = False
) -> Path:
    """Fetches `files`, verifies their digests, and returns the local directory.

    With `copy`, files on a mounted volume are copied to `scratch` too, so that they cannot change after verification.
    """
    try:
        local = folder.fetch_folder(directory, list(files), scratch)
        if copy:
            for name in files:
                private_copy(local / name, scratch / directory / name)
            local = scratch / directory
        mismatched = [name for name, expected in files.items() if digest_file(local / name) != expected]
    except (JobError, FileNotFoundError) as error:
        if isinstance(error, JobError) and error.reason is not Reason.NOT_FOUND:
            raise
        raise DamagedError(f"{folder.uri_of(directory)} is missing a file") from error
    if mismatched:
        raise DamagedError(f"{folder.uri_of(directory)}/{mismatched[0]} does not match its digest")
    return local
