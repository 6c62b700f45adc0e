"""Finds the untrained model's results on the same rows, so that they are computed once for all of a job's runs."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from lorakeet.api.reasons import JobError
from lorakeet.api.spec_evaluation import Split
from lorakeet.api.spec_hash import fingerprint
from lorakeet.protocol.trainer_config import TrainerConfig
from lorakeet.storage.store import Store
from lorakeet_trainer.data.dataset import TokenDataset
from lorakeet_trainer.data.images.archive import ImageArchive
from lorakeet_trainer.runs.directory import MAX_SEARCHED_RUNS, open_run_folder, open_trial_folder, stored_run_ids
from lorakeet_trainer.runs.eval_results import generation_hash
from lorakeet_trainer.runs.eval_rows import baseline_name, read_eval_rows
from lorakeet_trainer.runs.record import RunRecord


def baseline_key(config: TrainerConfig, record: RunRecord, split: Split, tokens: Path) -> str:
    """Hashes everything that the untrained model's results depend on. Training settings are not among them."""
    assert config.plan
    spec, dataset = config.spec, TokenDataset.open(tokens)
    dataset, digest = dataset.open_test() if split == "test" else dataset, hashlib.sha256()
    reads_columns = spec.effective_evaluation.reads_columns or spec.objective.info.row_type == "unpaired"
    for row in dataset.validation:
        for ids, loss_mask in dataset.sequences([row]):
            digest.update(b"%d:%b%b" % (len(ids), ids.tobytes(), loss_mask.tobytes()))
        digest.update(json.dumps(dataset.columns(row) if reads_columns else None).encode())
    if record.images:
        archive = ImageArchive.open(tokens)
        digest.update(archive.digests[sorted(dataset.images_of(dataset.validation))].tobytes())
        digest.update(str(spec.data.max_image_pixels).encode())
    models = record.pins.replace(data="", output="").to_json()
    tokens_and_precision = [record.trained_tokens.to_json(), record.stop_ids, config.plan.precision]
    objective = [record.spec["objective"], spec.training.seed if spec.objective.rollouts else None]
    wanted = spec.effective_evaluation.wanted
    # The labels for macroF1 come from the training rows.
    extras = [generation_hash(spec.effective_evaluation), "kl" in wanted, "macroF1" in wanted and record.pins.data]
    weights = [spec.model.quantization, spec.method.type, spec.method.lora.init, record.libraries]
    return fingerprint([digest.hexdigest(), models, weights, tokens_and_precision, objective, extras])


def _folders_to_search(config: TrainerConfig) -> Iterator[Store]:
    yield open_run_folder(config, str(config.run_id))
    if config.sweep and (first_trial := open_trial_folder(config, config.sweep.trials[0])):
        yield first_trial
    for run_id in islice((each for each in stored_run_ids(config) if each != config.run_id), MAX_SEARCHED_RUNS):
        yield open_run_folder(config, run_id)


def fetch_baselines(config: TrainerConfig, keys: dict[Split, str], scratch: Path) -> dict[Split, Path]:
    """Downloads each baseline that this run, another run of the job, or its sweep's first trial has stored."""
    found = dict[Split, Path]()
    for folder in _folders_to_search(config):
        with suppress(JobError):
            for split in keys.keys() - found.keys():
                if rows := read_eval_rows(folder, baseline_name(keys[split])):
                    found[split] = scratch / f"baseline-{split}.json.gz"
                    found[split].write_bytes(rows.pack()[1])
        if len(found) == len(keys):
            break
    return found
