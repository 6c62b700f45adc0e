"""Fetches a job's data files and its chat template, and computes their digests."""

from dataclasses import dataclass, field
from pathlib import Path

from lorakeet.api.reasons import JobError, Reason
from lorakeet.api.spec_data import Source
from lorakeet.api.uris import IMAGE_SUFFIXES, parse_uri, without_query
from lorakeet.protocol.trainer_config import TrainerConfig
from lorakeet.storage.retry import with_retries
from lorakeet.storage.store import digest_file, private_copy
from lorakeet_trainer.data import limits
from lorakeet_trainer.data.chat_template.select import built_in_template, template_in
from lorakeet_trainer.data.file_formats.dispatch import suffix_of
from lorakeet_trainer.data.file_formats.encoding import TextFile
from lorakeet_trainer.data.images.sources import CollectedImages
from lorakeet_trainer.data.sources.file_patterns import data_files, hub_files, is_glob, is_ignored, matches, split_glob
from lorakeet_trainer.data.types import FileError
from lorakeet_trainer.storage.https import download
from lorakeet_trainer.storage.open_store import open_hub, open_store


@dataclass(frozen=True)
class DataFile:
    uri: str
    path: Path
    sha256: str
    images_sha256: str | None = None
    """A digest of the images that its rows name, if any."""

    @property
    def digest(self) -> str:
        return self.sha256 + (self.images_sha256 or "")

    @property
    def digests(self) -> dict[str, str]:
        return {self.uri: self.sha256} | (
            {f"the images of {self.uri}": self.images_sha256} if self.images_sha256 else {}
        )

    @classmethod
    def at(cls, uri: str, path: Path) -> "DataFile":
        return cls(uri, path, digest_file(path).sha256)


@dataclass(frozen=True)
class FetchedSource:
    source: Source
    files: list[DataFile]
    skipped: list[str] = field(default_factory=list)
    """The files beside `files` that have no data file extension."""
    commit: str | None = None
    """For a dataset on the Hub."""
    row_warnings: list[str] = field(default_factory=list)

    @property
    def warnings(self) -> list[str]:
        has_images = any(file.images_sha256 for file in self.files)
        unread = [name for name in self.skipped if not (has_images and suffix_of(name) in IMAGE_SUFFIXES)]
        message = (
            f"{self.source.uri} also holds {', '.join(unread[:5])}: not read, since they lack a data file extension."
        )
        return [message] * bool(unread) + self.row_warnings


@dataclass(frozen=True)
class FetchedData:
    train: list[FetchedSource]
    validation: list[FetchedSource]
    template: str | None = None
    """The chat template that the spec sets, if any."""
    test: list[FetchedSource] = field(default_factory=list)
    images: CollectedImages | None = None


def fetch_data(config: TrainerConfig, scratch: Path) -> FetchedData:
    def fetch(split: str, sources: list[Source]) -> list[FetchedSource]:
        return [
            _fetch_source(config, source, scratch / f"{split}-{number}", split) for number, source in enumerate(sources)
        ]

    data = config.spec.data
    template = _fetch_template(config, scratch / "template")
    train, validation = fetch("train", data.train), fetch("validation", data.validation or [])
    return FetchedData(train, validation, template, fetch("test", data.test or []))


def _fetch_template(config: TrainerConfig, scratch: Path) -> str | None:
    template = config.spec.model.chat_template
    if template.uri is None:
        return built_in_template(template.name) if template.name else template.inline
    source = Source(uri=template.uri, credentials_secret=template.credentials_secret)
    file, *others = _fetch_source(config, source, scratch, "train").files
    try:
        if others or file.path.stat().st_size > limits.TEMPLATE_CHARACTERS:
            raise FileError("must be one file, of 1 MiB at most")
        text = template_in(TextFile(file.path, "utf-8", lambda _: None).start())
        text.encode()
    except (FileError, UnicodeError) as error:
        raise JobError(Reason.INVALID_TEMPLATE, f"The chat template at {file.uri} cannot be read: {error}.") from None
    return text


def _fetch_source(config: TrainerConfig, source: Source, scratch: Path, role: str) -> FetchedSource:
    scheme = parse_uri(source.uri).scheme
    if scheme == "https":
        path = with_retries(
            lambda: download(source.uri, scratch / "file", limits.FILE_BYTES, config.limits),
            config.timeouts.storage_seconds,
        )
        return FetchedSource(source, [DataFile.at(without_query(source.uri), path)])
    if scheme == "hf":
        return _fetch_from_hub(config, source, role)

    store = open_store(config, source.uri, source.credentials_secret)
    if store.stat(""):
        path = private_copy(store.fetch("", scratch), scratch / "file")
        return FetchedSource(source, [DataFile.at(source.uri, path)])
    names, skipped = data_files([entry.name for entry in store.entries()])
    if not names and is_glob(source.uri):
        folder, pattern = split_glob(source.uri)
        store = open_store(config, folder, source.credentials_secret)
        entries = store.entries(recursive="/" in pattern or "**" in pattern)
        names = [entry.name for entry in entries if matches(entry.name, pattern) and not is_ignored(entry.name)]
    _require_files(source, names, skipped)
    local = store.fetch_folder("", names, scratch)
    files = [DataFile.at(store.uri_of(name), private_copy(local / name, scratch / name)) for name in names]
    return FetchedSource(source, files, skipped)


def _fetch_from_hub(config: TrainerConfig, source: Source, role: str) -> FetchedSource:
    location = parse_uri(source.uri.replace("hf://datasets/", "hf://", 1))
    hub, path = open_hub(config, location.root, source.credentials_secret, "dataset"), location.path
    commit, names = hub.resolve(source.revision)
    skipped: list[str] = []
    if not path:

        def read_card() -> str:
            return (hub.fetch(commit, ["README.md"]) / "README.md").read_text("utf-8-sig", "replace")

        names = hub_files(source, sorted(names), read_card, role)
    elif source.subset or source.split:
        raise JobError(Reason.INVALID_SPEC, f"{source.uri} names files, so subset and split cannot apply. Remove them.")
    elif exact := [name for name in sorted(names) if name == path or matches(name, path)]:
        names = exact
    else:
        names, skipped = data_files([name for name in sorted(names) if name.startswith(f"{path}/")])
    _require_files(source, names, skipped)
    local = hub.fetch(commit, names)
    files = [DataFile.at(f"hf://{hub.name}/{name}", local / name) for name in names]
    return FetchedSource(source, files, skipped, commit)


def _require_files(source: Source, names: list[str], skipped: list[str]) -> None:
    if not names and any(each.endswith(".arrow") for each in skipped):
        message = f"{source.uri} holds Arrow files, as save_to_disk writes. Save it as Parquet, with to_parquet."
        raise JobError(Reason.INVALID_DATA, message)
    if not names:
        found = f"holds no data file, only others like {skipped[0]}" if skipped else "does not exist, or holds no file"
        raise JobError(Reason.NOT_FOUND, f"{source.uri} {found}. Check its name.")
