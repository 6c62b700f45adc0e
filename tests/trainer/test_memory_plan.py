"""The plan's estimate is near what a rank really holds, and its choice is the fastest that fits."""

import pytest
import torch
from accelerate import init_empty_weights
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoConfig, AutoModelForCausalLM

from lorakeet.api.reasons import JobError, Reason
from lorakeet.api.spec import Spec
from lorakeet.api.status import DataCounts
from lorakeet_trainer.messages import Assignment
from lorakeet_trainer.planning.fitting import check_fit
from lorakeet_trainer.planning.footprint import footprint_of
from lorakeet_trainer.planning.memory import estimate
from lorakeet_trainer.planning.plan import make_plan
from lorakeet_trainer.runs.identity import resolve
from lorakeet_trainer.runs.record import RunRecord
from lorakeet_trainer.storage.base_model import PinnedModel
from lorakeet_trainer.training.methods import apply_method, count_parameters
from tests.support.jobs import merged
from tests.support.memory_rank import LENGTH, ROWS
from tests.support.models import save_tiny_model, tiny_tokenizer
from tests.support.ranks import start_ranks, write_rows

GIB = 1 << 30
LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "vocab_size": 128256}
LLAMA_8B |= {"num_attention_heads": 32, "num_key_value_heads": 8}


def spec_of(**changes):
    return Spec.model_validate(merged({"model": {"uri": "a/b"}, "data": {"train": [{"uri": "x"}]}}, changes))


def record_of(config, spec, longest=2048, shared=0):
    with init_empty_weights():
        model = AutoModelForCausalLM.from_config(config)
    model.tie_weights()
    with init_empty_weights():
        model = apply_method(model, resolve(spec))
    return RunRecord.model_construct(
        data=DataCounts.model_construct(longest=longest),
        parameters=count_parameters(model),
        footprint=footprint_of(model, spec),
        validation_answers=0,
        longest_row=longest,
        shared_prefix=shared,
        total_steps=1,
        prepared={},
        model=PinnedModel.model_construct(files={}),
        others={},
    )


SMALL = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 4}
HEADS = {"head_dim": 32}
DELTA_NET = {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
FAMILIES = {
    "llama": SMALL,
    "qwen3": SMALL | HEADS,
    "gemma2": SMALL | HEADS | {"layer_types": ["sliding_attention", "full_attention"] * 2},
    "phi3": SMALL,
    "mixtral": SMALL,
    "gpt2": {"n_embd": 128, "n_layer": 4},
    "qwen3_5_text": SMALL | HEADS | DELTA_NET | {"layer_types": ["linear_attention"] * 3 + ["full_attention"]},
}
BF16 = {"runtime": {"precision": "bf16"}}
EXPERTS = {"method": {"lora": {"targetParameters": ["experts.gate_up_proj", "experts.down_proj"]}}}
KINDS = {
    "dense": ("llama", BF16),
    "moe": ("mixtral", {}),
    "moe, adapted experts": ("mixtral", EXPERTS),
    "hybrid": ("qwen3_5_text", {}),
    "nf4": ("llama", BF16 | {"model": {"quantization": "nf4"}}),
    "int8": ("llama", BF16 | {"model": {"quantization": "int8"}}),
}
CHECKPOINTING = {"gradient_checkpointing": True}
# The family, changes to the spec, and changes to the plan.
CASES = {family: (family, {}, {}) for family in ("llama", "qwen3", "gemma2", "phi3", "gpt2")} | {
    **{name: (*kind, {}) for name, kind in KINDS.items()},
    **{f"{name}, checkpointing": (*kind, CHECKPOINTING) for name, kind in KINDS.items()},
    "two layers checkpointed": ("llama", {}, CHECKPOINTING | {"checkpointed_layers": 2}),
    "tiles": ("llama", {}, CHECKPOINTING | {"mlp_tile_tokens": 32}),
    "dora": ("llama", {"method": {"lora": {"dora": True}}}, {}),
    "freeze": ("llama", {"method": {"type": "freeze", "freeze": {"lastLayers": 2}}}, {}),
    "stage 3": ("llama", {"runtime": {"zeroStage": 3, "precision": "bf16"}}, {}),
    **{f"full, stage {n}": ("llama", {"method": {"type": "full"}, "runtime": {"zeroStage": n}}, {}) for n in range(4)},
}


@pytest.fixture(scope="module")
def held(tmp_path_factory):
    top, tokenizer, cases = tmp_path_factory.mktemp("memory"), tiny_tokenizer(), {}
    write_rows(top / "tokens")
    bases = {family: save_tiny_model(top / family, family, tokenizer, **sizes) for family, sizes in FAMILIES.items()}
    for name, (family, changes, settings) in CASES.items():
        spec = spec_of(**merged({"resources": {"processesPerNode": 2}, "runtime": {"zeroStage": 0}}, changes))
        record = record_of(AutoConfig.from_pretrained(bases[family]), spec, LENGTH)
        assert record.footprint.tiled_peak, "not measured"
        plan = make_plan(spec, record, None).but(micro_batch_tokens=ROWS * LENGTH, **settings)
        places, file = {"model": bases[family], "tokens": top / "tokens", "staging": top}, top / f"{len(cases)}.json"
        file.write_bytes(Assignment(spec=resolve(spec), plan=plan, base_name="", stop_ids=[3], **places).dump())
        cases[name] = file, estimate(spec, plan, record.sizes(spec))
    start_ranks("tests.support.memory_rank", [file for file, _ in cases.values()], 2)
    return {name: (torch.load(file.with_suffix(".pt")), memory) for name, (file, memory) in cases.items()}


@pytest.mark.parametrize("case", CASES)
def test_the_estimate_is_within_15_percent_of_the_tensors_that_a_rank_holds(held, case):
    real, memory = held[case]
    print(f"{case}: {memory.total / real['peak']:.2f} of the peak")
    assert memory.weight_bytes == pytest.approx(real["weights"], rel=0.03)
    assert memory.activation_bytes == pytest.approx(real["saved"], rel=0.15)
    assert memory.total == pytest.approx(real["peak"], rel=0.15)


@pytest.fixture(scope="module")
def llama():
    config = AutoConfig.for_model("llama", **LLAMA_8B)
    return {method: record_of(config, spec_of(method={"type": method})) for method in ("lora", "full")}


def planned(record, gibibytes, **changes):
    spec = spec_of(**changes)
    plan = make_plan(spec, record, gibibytes * GIB)
    return plan, check_fit(spec, record.sizes(spec), plan, gibibytes * GIB)


@pytest.mark.parametrize(
    ("method", "gpus", "gibibytes", "stage", "checkpointing"),
    [
        ("lora", 1, 80, 0, False),
        ("lora", 8, 80, 0, False),
        ("lora", 1, 24, 0, True),
        ("lora", 4, 16, 3, True),
        ("full", 8, 141, 1, False),
        ("full", 4, 80, 3, False),
    ],
)
def test_an_8b_model_gets_the_fastest_way_that_fits(llama, method, gpus, gibibytes, stage, checkpointing):
    plan, warnings = planned(llama[method], gibibytes, method={"type": method}, resources={"gpusPerNode": gpus})
    assert (plan.zero_stage, plan.gradient_checkpointing, warnings) == (stage, checkpointing, [])


def test_a_long_shared_prefix_is_worth_checkpointing_for(llama):
    record = llama["lora"].but(data=DataCounts.model_construct(longest=6000), longest_row=6000)
    plans = [planned(record.but(shared_prefix=shared), 48)[0] for shared in (0, 5800)]
    assert [plan.gradient_checkpointing for plan in plans] == [False, True]


@given(
    st.integers(8, 100),
    st.sampled_from([1, 2, 8]),
    st.sampled_from([None, 1, 3]),
    st.sampled_from([None, True, False]),
    st.sampled_from([None, 512, 9000]),
)
def test_what_the_user_set_stands_and_a_plan_that_passes_fits(llama, gibibytes, gpus, stage, checkpointing, tokens):
    runtime = merged({}, {"zeroStage": stage, "gradientCheckpointing": checkpointing, "microBatchTokens": tokens})
    spec = spec_of(runtime=runtime, resources={"gpusPerNode": gpus})
    plan = make_plan(spec, llama["lora"], gibibytes * GIB)
    assert runtime.items() <= plan.to_json().items()
    if plan.memory.total > gibibytes * GIB and not tokens:
        with pytest.raises(JobError):
            check_fit(spec, llama["lora"].sizes(spec), plan, gibibytes * GIB)


def test_a_job_that_cannot_fit_is_told_what_would_and_that_is_true(llama):
    with pytest.raises(JobError, match=r"has 16.0 GiB. It would fit with 2 GPUs; or model.quantization: nf4") as caught:
        planned(llama["lora"], 16)
    assert caught.value.reason is Reason.DOES_NOT_FIT
    assert planned(llama["lora"], 16, resources={"gpusPerNode": 2})[1] == []
    assert planned(llama["lora"], 16, model={"quantization": "nf4"})[1] == []
    with pytest.raises(JobError, match="left out of runtime"):
        planned(llama["lora"], 24, runtime={"gradientCheckpointing": False, "microBatchTokens": 8192})
    with pytest.raises(JobError, match=r"data\.maxLength: \d+"):
        planned(llama["lora"].but(data=DataCounts.model_construct(longest=60_000), longest_row=60_000), 24)
    assert "That is close" in planned(llama["lora"], 18)[1][0]


@pytest.mark.parametrize(("quantization", "published"), [("none", 16.2), ("nf4", 7.4)])
def test_the_estimate_for_llama_8b_is_near_torchtunes_figure(llama, quantization, published):
    runtime = {"gradientCheckpointing": True, "microBatchTokens": 4096}
    plan, _ = planned(llama["lora"], 80, runtime=runtime, model={"quantization": quantization})
    assert published < plan.memory.total / GIB < published + 2
