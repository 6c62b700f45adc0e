"""Lets a sweep's trials copy the tokenized data of its first trial, if they would produce the same."""

import logging
import shutil
import tempfile
from contextlib import suppress
from dataclasses import asdict, fields
from pathlib import Path

from lorakeet.api.base import Record
from lorakeet.api.reasons import JobError
from lorakeet.api.spec_hash import fingerprint
from lorakeet.api.status import DataCounts
from lorakeet.protocol.trainer_config import TrainerConfig
from lorakeet.storage.layout import PREPARED, TOKENIZER
from lorakeet_trainer.data.dataset import TokenDataset
from lorakeet_trainer.data.images.sources import ProcessedImages
from lorakeet_trainer.data.prepare import PreparedData, prepare
from lorakeet_trainer.data.sources.fetch import FetchedData
from lorakeet_trainer.data.tokenization.tokenizer_info import TokenizerInfo
from lorakeet_trainer.process.versions import installed_versions
from lorakeet_trainer.runs.directory import DamagedError, fetch_verified, open_trial_folder, read_record
from lorakeet_trainer.runs.run_id import SEMANTICS, data_digest, digest_test_data

log = logging.getLogger(__name__)


class _Summary(Record):
    """`PreparedData` without its tokens."""

    counts: DataCounts
    warnings: list[str]
    uses_template: bool
    corrected: bool
    test_warnings: list[str]
    has_tool_calls: bool


def _summary_name(config: TrainerConfig, data: FetchedData, tokenizer_info: TokenizerInfo) -> str:
    """The name has a hash of everything that `prepare` reads."""
    spec, rollouts = config.spec, config.spec.objective.rollouts
    graders = [each.to_json() for each in spec.objective.reward_graders]
    objective = [spec.objective.type, rollouts and rollouts.max_new_tokens, graders]
    settings = [spec.data.to_json(), spec.model.chat_template.to_json(), spec.effective_evaluation.reads_columns]
    inputs = [data_digest(data), digest_test_data(spec, data), asdict(tokenizer_info)]
    versions = [SEMANTICS, installed_versions(("lorakeet", "tokenizers"))]
    return f"summary-{fingerprint([objective, settings, inputs, versions])}.json"


def _copy_from_first_trial(config: TrainerConfig, summary_name: str, target: Path) -> bool:
    assert config.sweep
    with suppress(JobError, DamagedError), tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        folder = open_trial_folder(config, config.sweep.trials[0])
        if folder and (record := read_record(folder)) and summary_name in record.prepared:
            files = {name: file for name, file in record.prepared.items() if not name.startswith(f"{TOKENIZER}/")}
            shutil.move(fetch_verified(folder, PREPARED, files, Path(scratch), copy=True), target)
            log.info("Reusing the tokenized data of %s", config.sweep.trials[0].name)
            return True
    return False


def prepare_or_reuse(
    config: TrainerConfig,
    data: FetchedData,
    tokenizer_info: TokenizerInfo,
    folder: Path,
    images: ProcessedImages | None = None,
) -> PreparedData:
    if images or not config.sweep:  # Images take longer to open than their rows take to tokenize.
        return prepare(config.spec, data, tokenizer_info, folder, images)
    file = folder / _summary_name(config, data, tokenizer_info)
    if _copy_from_first_trial(config, file.name, folder):
        return PreparedData(TokenDataset.open(folder), **dict(_Summary.model_validate_json(file.read_bytes())))
    prepared = prepare(config.spec, data, tokenizer_info, folder)
    summary = {each.name: getattr(prepared, each.name) for each in fields(prepared) if each.name != "tokens"}
    file.write_bytes(_Summary(**summary).dump())
    return prepared
