from types import SimpleNamespace

import pytest
import torch

from lorakeet.api.reasons import JobError
from lorakeet_trainer.training.engine.gradient_order import GradientOrder


def check_second_of_two_ranks(*orders):
    sent = []

    def all_sum(values):
        sent.append(values)
        return sent[0] + values

    parameters = [torch.ones(1, requires_grad=True) for _ in range(3)]
    guard = GradientOrder(parameters, SimpleNamespace(size=2, device="cpu", all_sum=all_sum))
    for order in orders:
        sum(parameters[number].exp() for number in order).backward()
        guard.check()
    return len(sent)


def test_ranks_whose_gradients_come_in_different_orders_fail_before_the_update():
    assert check_second_of_two_ranks([0, 1, 2], [0, 1, 2]) == 2
    with pytest.raises(JobError, match=r"Set runtime\.zeroStage: 1"):
        check_second_of_two_ranks([0, 1, 2], [0, 2, 1])
