"""`lorakeet check`: runs the preflight checks and returns what they found, without leaving any output behind."""

import os
from itertools import groupby
from pathlib import Path

from tokenizers import Tokenizer

from lorakeet.api.objectives import RowType
from lorakeet.api.reasons import JobError, Reason
from lorakeet.api.uris import is_bucket, parse_uri
from lorakeet.protocol.check_result import CheckResult, Span
from lorakeet.protocol.pod_status import PodStatus
from lorakeet.protocol.trainer_config import TrainerConfig
from lorakeet_trainer.data.dataset import TokenDataset, TokenSequence
from lorakeet_trainer.data.image_tokens import decode_prompt
from lorakeet_trainer.preflight.eval_config import check_graders
from lorakeet_trainer.preflight.inputs import pin_inputs
from lorakeet_trainer.preflight.new_record import make_record
from lorakeet_trainer.preflight.run import pod_status_with_plan
from lorakeet_trainer.runs.directory import check_writable, open_run_folder


def check(config: TrainerConfig, scratch: Path, show: int) -> tuple[PodStatus, CheckResult]:
    inputs = pin_inputs(config, scratch)
    check_graders(config.spec)
    record, prepared, tokenizer_info = make_record(config, inputs, scratch)
    pod_status = pod_status_with_plan(config, record)
    if is_bucket(config.output):
        check_writable(open_run_folder(config, record.run_id))
    elif not parse_uri(config.output).scheme:
        nearest = next(path for path in (Path(config.output), *Path(config.output).parents) if os.path.lexists(path))
        if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
            raise JobError(Reason.ACCESS_DENIED, f"{config.output} cannot be written. Choose another output.")

    tokens, tokenizer = prepared.tokens, Tokenizer.from_str(tokenizer_info.tokenizer_json)
    max_repeat = max((each.repeat for each in config.spec.data.train), default=1)
    rows = list(dict.fromkeys(tokens.train[: show * max_repeat]))[:show]
    trains_labels = not config.spec.objective.rollouts
    shown = [tokens.sequences([row]) for row in rows]
    if config.spec.data.train_on_prompts:
        shown = [[each.fully_labelled() for each in row] for row in shown]
    return pod_status, CheckResult(
        histogram=record.lengths,
        rows=[[_spans(sequence, tokenizer, trains_labels) for sequence in row] for row in shown],
        notes=[_note(config.spec.objective.info.row_type, tokens, row) for row in rows],
    )


def _note(row_type: RowType, tokens: TokenDataset, row: int) -> str:
    if row_type == "unpaired":
        return "a good completion" if tokens.desirable[row] else "a bad completion"
    if row_type == "prompt":
        return "a prompt and its reference" if tokens.sequences([row])[0].loss_mask.any() else "a prompt"
    return ""


def _spans(sequence: TokenSequence, tokenizer: Tokenizer, trains_labels: bool) -> list[Span]:
    spans, end, offset = [], 0, 0
    for in_loss, run in groupby(sequence.loss_mask):
        end += len(list(run))
        # Decode from the start each time, because a tokenizer may drop a leading space.
        text = decode_prompt(tokenizer, sequence.ids[:end])
        spans.append(Span(text=text[offset:], trained=bool(in_loss) and trains_labels))
        offset = len(text)
    return spans
