"""With images, each step and each completion equal those of stock transformers and PEFT, one row at a time."""

import pytest
import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model

from lorakeet_trainer.launcher.download_inputs import download_inputs
from lorakeet_trainer.runs.directory import open_run_folder
from tests.support.image_rank import NEW_TOKENS, RATE, STEPS
from tests.support.jobs import make_order
from tests.support.pods import checked
from tests.support.ranks import start_ranks
from tests.support.vision import (
    FAMILIES,
    ROWS,
    SIZES,
    image_spec,
    save_tiny_vlm,
    stock_completion,
    stock_inputs,
    stock_logprobs,
    stock_model,
    stock_processor,
)

pytestmark = pytest.mark.long

TOWER = {"method": {"trainVisionTower": True}}
FULL = {"method": {"type": "full", "lora": None, "trainVisionTower": True}}
DPO = {"objective": {"type": "dpo", "dpo": {"beta": 0.5}}}
GRADER = {"name": "vowel", "type": "regex", "pattern": "^[^e]*$"}
GRPO = {"objective": {"type": "grpo", "grpo": {"graders": [GRADER], "samples": 3, "maxNewTokens": 4}}}
WITH_KL = {"objective": GRPO["objective"] | {"grpo": GRPO["objective"]["grpo"] | {"klCoefficient": 0.5}}}


def runtime(**settings):
    return {"runtime": settings}


CASES = {family: (family, {}) for family in FAMILIES} | {
    "idefics3, tower": ("idefics3", TOWER | runtime(microBatchTokens=64)),
    "qwen3_5, tower, stage 2": ("qwen3_5", TOWER | runtime(zeroStage=2, microBatchTokens=64)),
    "qwen3_vl, tower, stage 2": ("qwen3_vl", TOWER | runtime(zeroStage=2)),
    "gemma4, tower, full, stage 2": ("gemma4", FULL | runtime(zeroStage=2)),
    "qwen3_vl, tower, stage 3": ("qwen3_vl", TOWER | runtime(zeroStage=3, gradientCheckpointing=True)),
    "gemma3, tower, full": ("gemma3", FULL),
    "gemma4, tower, checkpointing": ("gemma4", TOWER | runtime(gradientCheckpointing=True)),
    "gemma3, stage 3": ("gemma3", runtime(zeroStage=3)),
    "gemma3, padded": ("gemma3", runtime(attention="padded")),
    "qwen3_vl, padded": ("qwen3_vl", runtime(attention="padded")),
    "gemma3, bf16": ("gemma3", runtime(precision="bf16")),
    "qwen3_5, dpo": ("qwen3_5", DPO),
    "qwen3_vl, grpo": ("qwen3_vl", GRPO),
    "gemma3, grpo, kl": ("gemma3", WITH_KL),
    "qwen3_5, grpo, kl, tower": ("qwen3_5", WITH_KL | TOWER),
}


def with_answer(row, text):
    return row | {"messages": [row["messages"][0], {"role": "assistant", "content": text}]}


def first_turn(row):
    return {"messages": row["messages"][:2], "images": row["images"][: row["messages"][0]["content"].count("<image>")]}


def rows_for(objective):
    if objective == "sft":
        return ROWS
    rows = [*map(first_turn, ROWS)]
    if objective == "grpo":
        return rows
    return [
        {"chosen": row["messages"], "rejected": with_answer(row, "I do not know")["messages"], "images": row["images"]}
        for row in rows
    ]


def objective_of(case):
    return CASES[case][1].get("objective", {}).get("type", "sft")


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    root = tmp_path_factory.mktemp("images")
    bases, configs = {family: save_tiny_vlm(root / family, family) for family in FAMILIES}, {}
    for number, (case, (family, changes)) in enumerate(CASES.items()):
        folder = root / str(number)
        spec = image_spec(folder, bases[family], rows_for(objective_of(case)), training={"maxGradNorm": 0}, **changes)
        order, _ = checked(make_order(spec), folder)
        inputs = download_inputs(order, open_run_folder(order, order.run_id), folder / "s", print, first_node=True)
        configs[case] = inputs.worker_config
    return configs


@pytest.fixture(scope="module", params=[1, 2], ids="{} ranks".format)
def outcomes(request, prepared, tmp_path_factory):
    folder, ranks, files = tmp_path_factory.mktemp("ranks"), request.param, {}
    for number, (case, config) in enumerate(prepared.items()):
        spec = config.spec.replace(resources=config.spec.resources.replace(processes_per_node=ranks))
        plan = config.plan.replace(ranks=ranks, zero_stage=config.plan.zero_stage or ranks - 1)
        files[case] = folder / f"{number}.json"
        files[case].write_bytes(config.replace(spec=spec, plan=plan, staging=folder / str(number)).dump())
    start_ranks("tests.support.image_rank", files.values(), ranks)
    return {case: torch.load(file.with_suffix(".pt")) | {"ranks": ranks} for case, file in files.items()}


class Stock:
    def __init__(self, config, weights):
        self.folder, self.processor = config.tokens.parents[1], stock_processor(config.model)
        self.model = stock_model(config.model)
        if config.spec.method.type == "lora":
            layers = [name.removeprefix("base_model.model.").partition(".lora_")[0] for name in weights]
            self.model = get_peft_model(self.model, LoraConfig(r=4, lora_alpha=8, target_modules=layers)).eval()

    def logprobs(self, row):
        return stock_logprobs(self.model, self.processor, self.folder, row)

    def completion_logprobs(self, row, completion):
        inputs = stock_inputs(self.processor, self.folder, row | {"messages": row["messages"][:1]}, prompt=True)
        sampled = torch.tensor([completion[:-1]], dtype=torch.long)
        sampled[sampled == self.model.config.image_token_id] = 0  # transformers would expect an image for it.
        ids = torch.cat([inputs["input_ids"], sampled], dim=1)
        for name in [name for name in inputs if "token_type" in name]:
            inputs[name] = F.pad(inputs[name], (0, len(completion) - 1))
        logits = self.model(**dict(inputs) | {"input_ids": ids, "attention_mask": None}).logits[0, -len(completion) :]
        return logits.log_softmax(dim=-1)[range(len(completion)), completion]

    def sft_loss(self, rows, _):
        return -torch.cat([self.logprobs(ROWS[row]) for row in rows]).mean()

    def dpo_loss(self, rows, _):
        def margins():
            pairs = [(first_turn(ROWS[row]), with_answer(first_turn(ROWS[row]), "I do not know")) for row in rows]
            return torch.stack([self.logprobs(chosen).sum() - self.logprobs(other).sum() for chosen, other in pairs])

        with torch.no_grad(), self.model.disable_adapter():
            reference = margins()
        return -F.logsigmoid(0.5 * (margins() - reference)).mean()

    def grpo_loss(self, rows, rollouts, kl_coefficient=0):
        texts = [self.processor.tokenizer.decode(ids).removesuffix("<|im_end|>") for ids, _ in rollouts]
        rewards = torch.tensor([float("e" not in text) for text in texts]).view(-1, 3)
        advantages, losses = (rewards - rewards.mean(dim=1, keepdim=True)).flatten(), []
        for number, (completion, sampled) in enumerate(rollouts):
            logprobs = self.completion_logprobs(row := first_turn(ROWS[rows[number // 3]]), completion)
            assert sampled == pytest.approx(logprobs.tolist(), abs=2e-4)
            with torch.no_grad(), self.model.disable_adapter():
                reference = self.completion_logprobs(row, completion)
            kl = (reference - logprobs).expm1() - (reference - logprobs)
            losses.append((kl_coefficient * kl - advantages[number]) * (logprobs - logprobs.detach()).exp())
        return torch.cat(losses).mean()


@pytest.mark.parametrize("case", CASES)
def test_losses_gradients_and_completions_equal_stock(prepared, outcomes, case):
    outcome, half = outcomes[case], "bf16" in case
    assert (outcome["attention"], outcome["warnings"]) == ("padded" if "padded" in case else "sdpa", [])
    stock, weights = Stock(prepared[case], outcome["weights"][0]), outcome["weights"]
    parameters = dict(stock.model.named_parameters())
    assert any("vis" in name for name in weights[0]) == ("tower" in case)
    for step, rows in enumerate(STEPS):
        stock.model.load_state_dict(weights[step], strict=False)
        extras = [0.5] * ("kl" in case)
        rollouts = outcome["rollouts"] and outcome["rollouts"][step]
        loss = getattr(stock, f"{objective_of(case)}_loss")(rows, rollouts, *extras)
        assert outcome["losses"][step] == pytest.approx(loss.item(), rel=0.02 if half else 1e-4, abs=1e-5)
        gradients = torch.autograd.grad(loss, [parameters[name] for name in weights[0]], materialize_grads=True)
        for in_tower in {False, "tower" in case}:  # Apart, because the tower's gradient is the smaller.
            pairs = [
                (gradient.flatten(), (weights[step][name] - weights[step + 1][name]).flatten() / RATE)
                for name, gradient in zip(weights[0], gradients, strict=True)
                if ("vis" in name) == in_tower
            ]
            expected, actual = (torch.cat(each) for each in zip(*pairs, strict=True))
            assert (actual - expected).norm() <= (0.15 if half else 1e-3) * expected.norm() + 1e-6
            assert expected.any() or step == 2 or objective_of(case) == "grpo"
    if not half:
        stock.model.load_state_dict(weights[-1], strict=False)
        rows = enumerate(map(first_turn, ROWS))
        arguments = stock.model, stock.processor, stock.folder
        expected = [stock_completion(*arguments, row, NEW_TOKENS - n % 3) for n, row in rows]
        for actual, ids in zip(outcome["completions"], expected, strict=True):
            end = [*ids, placeholder := stock.model.config.image_token_id].index(placeholder) + 1
            assert actual[:end] == ids[:end]  # Ours continues from token 0 after a placeholder.


def test_one_of_two_ranks_has_no_image(outcomes):
    for case in ("idefics3", "qwen3_5", "gemma3", "qwen3_5, tower, stage 2", "qwen3_vl, tower, stage 3"):
        assert sorted(outcomes[case]["has_images"][1]) == [False, True][-outcomes[case]["ranks"] :]


def test_a_frozen_tower_encodes_each_image_once_over_all_ranks_steps_and_generation(outcomes):
    encoded = {case: outcome["encoded"] for case, outcome in outcomes.items() if "tower" not in case}
    # At ZeRO-3 the ranks make equally many calls, and both feature files have an odd number of images.
    assert encoded.pop("gemma3, stage 3") == len(SIZES) + 2 * (outcomes["gemma3"]["ranks"] - 1)
    assert {*encoded.values()} == {len(SIZES)}


def test_models_without_recurrent_layers_generate_with_continuous_batching(outcomes):
    assert [family for family in FAMILIES if not outcomes[family]["continuous"]] == ["qwen3_5"]
