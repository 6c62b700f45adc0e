"""Measures the model on the validation rows. Every rank takes part, and gets the same scores."""

import math

import torch
from tokenizers import Tokenizer

from lorakeet.api.spec_evaluation import MATCHES
from lorakeet_trainer.data.answers import Answer
from lorakeet_trainer.matching import matches
from lorakeet_trainer.planning.memory import generation_tokens
from lorakeet_trainer.runs.folder import DECODER
from lorakeet_trainer.runs.measurements import Measurement, Sample, Scores
from lorakeet_trainer.training.generating import generate
from lorakeet_trainer.training.objectives.base import Objective
from lorakeet_trainer.training.saving import diverged

_SAMPLES, _SAMPLE_TOKENS, _SAMPLE_CHARACTERS = 8, 64, 2000


class Evaluator:
    def __init__(self, objective: Objective) -> None:
        assignment = objective.assignment
        self._settings, self._stops = assignment.spec.evaluation, assignment.stop_ids
        self._objective, self._tokens, self._parts = objective, objective.tokens, objective.parts
        self._decoder = Tokenizer.from_file(str(assignment.tokens / DECODER))

    @torch.no_grad()
    def measure(self, step: int) -> Measurement:
        if not len(self._tokens.validation):
            return Measurement()
        self._parts.scorer.eval()
        own = self._objective.scores()
        if not math.isfinite(own["loss"]):
            raise diverged(step)
        scores, samples = self._generated()
        self._parts.scorer.train()
        return Measurement(scores=own | scores, samples=samples, max_new_tokens=self._settings.max_new_tokens)

    def _text(self, ids: list[int]) -> str:
        return str(self._decoder.decode(ids[:-1] if ids and ids[-1] in self._stops else ids, skip_special_tokens=False))

    def _limit(self, answer: Answer) -> int:
        limit = self._settings.max_new_tokens or (len(answer.expected) or _SAMPLE_TOKENS) * 5 // 4 + 8
        context = getattr(self._parts.scorer.config, "max_position_embeddings", None)
        return max(1, min(limit, context - len(answer.prompt))) if context else limit

    def _generated(self) -> tuple[Scores, list[Sample]]:
        metrics, rows = [each for each in self._settings.wanted if each in MATCHES], self._tokens.validation
        spread = slice(None, None, -(-len(rows) // _SAMPLES))  # A file may be sorted by its answers.
        answers = self._objective.answers(rows if metrics else rows[spread])
        if not answers:
            return {}, []
        shown = slice(None, None, -(-len(answers) // _SAMPLES))
        answers, shown = (answers, shown) if metrics else (answers[shown], slice(None))
        limits = [self._limit(each) if metrics else min(self._limit(each), _SAMPLE_TOKENS) for each in answers]
        plan = self._parts.plan
        outputs = generate(
            self._parts.scorer,
            answers,
            limits,
            self._stops,
            generation_tokens(plan),
            self._objective.group,
            in_step=plan.zero_stage == 3,
        )
        pairs = [
            (self._text(each.expected.tolist()), self._text(ids)) for each, ids in zip(answers, outputs, strict=True)
        ]
        scores = {}
        for metric in metrics:
            marks = [
                matches(metric, *pair, stopped=ids[-1] in self._stops) for pair, ids in zip(pairs, outputs, strict=True)
            ]
            counted = [mark for mark in marks if mark is not None]
            scores[str(metric)] = sum(counted) / len(counted)
        samples = [
            Sample(
                prompt=self._decoder.decode(each.prompt.tolist(), skip_special_tokens=False)[-_SAMPLE_CHARACTERS:],
                expected=expected[:_SAMPLE_CHARACTERS],
                answer=answer[:_SAMPLE_CHARACTERS],
            )
            for each, (expected, answer) in zip(answers[shown], pairs[shown], strict=True)
        ]
        return scores, samples
