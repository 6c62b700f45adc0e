"""Evaluation results (scores and sample completions), from before training and after a given step."""

import math

from lorakeet.api.base import Json, Record, T
from lorakeet.api.spec import Spec
from lorakeet.api.spec_evaluation import MAX_METRICS, Evaluation, Split, gain
from lorakeet.api.spec_graders import Grader
from lorakeet.api.spec_hardware import Precision
from lorakeet.api.spec_hash import fingerprint
from lorakeet.api.status import Score

Scores = dict[str, float]


class Sample(Record):
    prompt: str
    expected: str
    answer: str
    images: list[str] = []  # noqa: RUF012 - pydantic copies defaults
    """The digests of the prompt's images."""


class ScoredRow(Record):
    ids: list[int]
    scores: list[float]
    """For each token after the first: its log-probability, or a reward model's value at the preceding position. In a
    row with an image, only for the tokens after it."""


class ScoreDetail(Record):
    rows: int
    """How many rows were scored."""
    count: float = 0
    """What the score is a mean over: completions, or for the loss tokens."""
    failed: int = 0
    """How many completions the grader could not score."""
    error: str | None = None
    """Why it failed on the first of those."""
    interval: tuple[float, float] | None = None
    """The score's 95% confidence interval."""
    change: tuple[float, float] | None = None
    """The 95% confidence interval of the paired difference from the score before training."""


class EvalResult(Record):
    """One model's results on the validation rows, with those on the test rows nested in `test`."""

    step: int | None = None
    reference: list[ScoredRow] = []  # noqa: RUF012 - pydantic copies defaults
    """Outputs that the exported model must reproduce."""
    precision: Precision | None = None
    """The precision of the attempt that computed `reference`."""
    scores: Scores = {}  # noqa: RUF012
    details: dict[str, ScoreDetail] = {}  # noqa: RUF012
    """By metric. A grader that failed on every completion is here, but not in `scores`."""
    graders: dict[str, str] = {}  # noqa: RUF012
    """A hash of each grader's settings."""
    samples: list[Sample] = []  # noqa: RUF012
    max_new_tokens: int | None = None
    cut_off: int = 0
    """How many scored completions reached the token limit."""
    not_a_label: float | None = None
    """With macroF1, the share of completions that are not one of the labels."""
    rows_file: str | None = None
    """The `EvalRows` file in the run folder."""
    generation: str | None = None
    """The `generation_hash` of the settings that the completions were generated with."""
    data_digest: str | None = None
    """For the test rows, which can change within a run: the digest of their sources."""
    test: "EvalResult | None" = None

    def split(self, name: Split) -> "EvalResult":
        return self if name == "validation" else self.test or EvalResult()

    def score_range(self, metric: str) -> tuple[float, float]:
        """Returns the score if every completion that the grader failed on had scored 0, and if each had scored 1."""
        score, detail = self.scores.get(metric, 0), self.details.get(metric)
        if not (detail and detail.failed):
            return score, score
        total = detail.count + detail.failed
        return score * detail.count / total, (score * detail.count + detail.failed) / total

    def worst_and_best(self, metric: str) -> list[float]:
        return sorted(self.score_range(metric), key=lambda score: gain(metric, 0, score))

    def worst_case(self) -> Scores:
        """For each metric that has ungraded completions, the score if those count against it."""
        return {name: self.worst_and_best(name)[0] for name, detail in self.details.items() if detail.failed}

    def restricted_to(self, spec: Spec) -> "EvalResult":
        """Drops the scores of graders and test rows that were removed from the spec."""
        removed = {name for name in self.graders if not spec.effective_evaluation.grader_of(name)}

        def kept(values: dict[str, T]) -> dict[str, T]:
            return {name: value for name, value in values.items() if name.partition(".")[0] not in removed}

        test = self.test.restricted_to(spec) if self.test and spec.data.test else None
        return self.replace(scores=kept(self.scores), details=kept(self.details), graders=kept(self.graders), test=test)

    def is_incomplete(self, evaluation: Evaluation) -> bool:
        """Whether a requested metric is missing, or was computed with other settings."""
        limit_changed = len(evaluation.wanted) > 1 and self.max_new_tokens != evaluation.max_new_tokens
        grader_changed = any(self.graders.get(each.name) != grader_hash(each) for each in evaluation.graders or [])
        return limit_changed or grader_changed or not {*self.scores, *self.details} >= set(evaluation.wanted)


def grader_hash(grader: Grader) -> str:
    return fingerprint(grader.to_json())


def generation_hash(evaluation: Evaluation) -> str:
    """Hashes the settings that decide which completions are generated, and their token limits."""
    return fingerprint([evaluation.scores_completions, bool(evaluation.graders), evaluation.max_new_tokens])


class EvalResults(Record):
    before: EvalResult = EvalResult()
    after: EvalResult = EvalResult()

    def split(self, name: Split) -> "EvalResults":
        return EvalResults(before=self.before.split(name), after=self.after.split(name))

    def restricted_to(self, spec: Spec) -> "EvalResults":
        return EvalResults(before=self.before.restricted_to(spec), after=self.after.restricted_to(spec))

    def status_scores(self) -> list[Score]:
        scores = []
        for name in list(self.before.scores | self.before.details | self.after.scores | self.after.details)[
            :MAX_METRICS
        ]:
            score = Score(metric=name, before=self.before.scores.get(name), after=self.after.scores.get(name))
            if detail := self.after.details.get(name) or self.before.details.get(name):
                score = score.replace(rows=detail.rows, failed=detail.failed or None)
            if detail and detail.interval and score.after is not None:
                low, high = detail.interval  # Rounded outwards, to keep the termination message short.
                score = score.replace(low=math.floor(low * 1e4) / 1e4, high=math.ceil(high * 1e4) / 1e4)
            scores.append(score)
        return scores

    def side_by_side(self) -> list[Json]:
        before = {(each.prompt, *each.images): each.answer for each in self.before.samples}
        return [
            {"prompt": each.prompt, "expected": each.expected}
            | {"before": before.get((each.prompt, *each.images)), "after": each.answer}
            | ({"images": each.images} if each.images else {})
            for each in self.after.samples
        ]
