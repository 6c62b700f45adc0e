import json
from pathlib import Path

import pytest

from lorakeet.importers.message_names import FIELDS, ROLES
from lorakeet_trainer.data.row_formats.messages import read_messages

LORA = {"adapter": "lora", "lora_target_linear": True}


def test_axolotls_defaults_are_written_where_ours_differ(axolotl):
    assert axolotl().spec == {
        "model": {"uri": "hf://acme/base"},
        "data": {"train": [{"uri": "hf://acme/chats"}], "validationFraction": 0, "maxLength": 512, "onTooLong": "skip"},
        "objective": {"type": "sft"},
        "method": {"type": "full"},
        "training": {
            "epochs": 1,
            "globalBatchSize": 1,
            "learningRate": 1e-4,
            "schedule": "cosine",
            "warmupRatio": 0.03,
            "seed": 42,
        },
    }


@pytest.mark.parametrize(("size", "pixels"), [(512, 262144), ([640, 480], 307200), (None, None)])
def test_a_processor_means_images_and_no_length_limit(axolotl, size, pixels):
    data = axolotl(processor_type="AutoProcessor", image_size=size, sequence_len=100).spec["data"]
    assert (data.get("maxImagePixels"), data.get("maxLength")) == (pixels, None)


def test_qlora_with_a_paged_optimizer_is_imported_with_a_note(axolotl):
    keys = {"lora_r": 32, "lora_alpha": 16, "lora_dropout": 0.05, "lora_target_modules": ["q_proj"]}
    result = axolotl(adapter="qlora", load_in_4bit=True, optimizer="paged_adamw_8bit", **keys)
    assert result.spec["model"]["quantization"] == "nf4"
    assert result.spec["method"]["lora"] == {"rank": 32, "alpha": 16, "dropout": 0.05, "targetModules": ["q_proj"]}
    assert "optimizer: paged_adamw_8bit becomes AdamW" in result.under("Carried over with a difference")


@pytest.mark.parametrize(
    ("keys", "options", "rows", "resources"),
    [
        ({}, [], 6, None),
        ({}, ["--gpus=4"], 24, {"gpusPerNode": 4}),
        ({}, ["--gpus=16"], 96, {"nodes": 2, "gpusPerNode": 8}),
        ({"tensor_parallel_size": 2, "dp_shard_size": 4}, [], 24, {"gpusPerNode": 8}),
        ({"gradient_accumulation_steps": None, "batch_size": 10}, [], 10, None),
        ({"sample_packing": True, "sequence_len": 1000}, ["--tokens-per-row=200"], 30, None),
        ({"sample_packing": False, "sequence_len": 1000}, ["--tokens-per-row=200"], 6, None),
    ],
)
def test_the_global_batch_counts_the_rows_of_every_gpu(axolotl, keys, options, rows, resources):
    spec = axolotl(*options, **{"micro_batch_size": 2, "gradient_accumulation_steps": 3} | keys).spec
    assert (spec["training"]["globalBatchSize"], spec.get("resources")) == (rows, resources)


def test_the_report_says_what_was_assumed_about_gpus_and_packing(axolotl):
    result = axolotl(sample_packing=True)
    assert "x 1 GPU. If you trained on another number of GPUs, pass --gpus" in result.under("Assumed")
    assert "--tokens-per-row" in result.under("Carried over with a difference")


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"max_steps": 50, "num_epochs": 2}, {"maxSteps": 50, "epochs": None}),
        ({"lr_scheduler": "constant", "warmup_steps": 9}, {"warmupRatio": 0, "warmupSteps": None}),
        ({"lr_scheduler": "constant_with_warmup", "warmup_steps": 9}, {"schedule": "constant", "warmupSteps": 9}),
        ({"warmup_steps": 0.2}, {"warmupRatio": 0.2}),
        ({"warmup_steps": 0}, {"warmupRatio": 0}),
        ({"cosine_min_lr_ratio": 0.1, "adam_beta2": 0.95}, {"finalLearningRateRatio": 0.1, "adamBeta2": 0.95}),
        ({"learning_rate": "3e-5", "max_grad_norm": 0}, {"learningRate": 3e-5, "maxGradNorm": 0}),
    ],
)
def test_the_schedule_keeps_its_meaning(axolotl, keys, expected):
    training = axolotl(**keys).spec["training"]
    assert {name: training.get(name) for name in expected} == expected


def test_evaluation_needs_validation_rows(axolotl):
    keys = {"evals_per_epoch": 4, "early_stopping_patience": 2}
    assert axolotl(val_set_size=0.1, **keys).spec["evaluation"] == {
        "timesPerEpoch": 4,
        "selectBy": "loss",
        "patience": 2,
    }
    assert "evaluation" not in axolotl(**keys).spec


@pytest.mark.parametrize(
    ("dataset", "keys", "source"),
    [
        ({"field_messages": "turns"}, {}, {"columns": {"messages": "turns"}}),
        ({"split": "train_sft[:300]", "name": "en"}, {}, {"subset": "en", "split": "train_sft", "maxRows": 300}),
        ({"data_files": "a/b.jsonl", "split": "train"}, {}, {"uri": "hf://acme/chats/a/b.jsonl"}),
        ({"path": "json", "data_files": ["a/b.jsonl"]}, {}, {"uri": "./a/b.jsonl"}),
        ({"path": "mine/rows.jsonl"}, {}, {"uri": "./mine/rows.jsonl"}),
        ({"type": "completion", "field": "body"}, {}, {"columns": {"text": "body"}}),
        ({"type": "chatml.intel"}, {"rl": "dpo"}, {"columns": {"prompt": "question"}}),
        (
            {"type": {"field_instruction": "q", "field_output": "y", "format": "{instruction} "}},
            {},
            {"columns": {"prompt": "q", "completion": "y"}},
        ),
    ],
)
def test_a_dataset_becomes_a_source(axolotl, dataset, keys, source):
    assert axolotl(dataset=dataset, **keys).spec["data"]["train"] == [{"uri": "hf://acme/chats"} | source]


def test_plain_text_is_pretraining_and_takes_no_template(axolotl):
    spec = axolotl(dataset={"type": "completion"}, chat_template="chatml").spec
    assert (spec["objective"], spec["model"]) == ({"type": "pretrain"}, {"uri": "hf://acme/base"})


def test_paths_start_at_the_workdir(axolotl):
    Path("project/acme/base").mkdir(parents=True)
    result = axolotl("--workdir=project", dataset={"path": "rows.jsonl"})
    assert result.spec["model"]["uri"] == "./project/acme/base"
    assert "./project/rows.jsonl was not found" in result.under("Before you run it")


def test_a_pattern_for_every_layer_becomes_layer_names(axolotl):
    pattern = r"model.language_model.layers.[\d]+.(self_attn|mlp).(q|up)_proj"
    lora = axolotl(adapter="lora", lora_target_modules=pattern).spec["method"]["lora"]
    assert lora["targetModules"] == ["q_proj", "up_proj"]


def test_a_deepspeed_file_is_read_key_by_key(axolotl):
    zero = {"zero_optimization": {"stage": 3, "offload_optimizer": {"device": "cpu"}}, "gradient_clipping": 0.5}
    Path("ds.json").write_text(json.dumps(zero))
    spec = axolotl(deepspeed="ds.json").spec
    assert (spec["runtime"], spec["training"]["maxGradNorm"]) == ({"zeroStage": 3, "offload": True}, 0.5)
    assert axolotl(deepspeed="ds.json", load_in_4bit=True, **LORA).spec["runtime"]["zeroStage"] == 2
    Path("ds.json").write_text(json.dumps(zero | {"optimizer": {"type": "Lamb"}}))
    assert "deepspeed.optimizer" in axolotl(deepspeed="ds.json").refusal()


def test_simpo_is_imported_only_without_its_default_sft_loss(axolotl):
    assert "cpo_alpha: 0" in axolotl(rl="simpo").refusal()
    assert axolotl(rl="simpo", cpo_alpha=0).spec["objective"] == {"type": "simpo", "simpo": {"beta": 0.1}}


def test_grpo_without_its_reward_functions_counts_prompts(axolotl):
    trl = {"reward_funcs": ["mine.correct"], "num_generations": 4}
    spec = axolotl("--drop-unsupported", rl="grpo", trl=trl, micro_batch_size=12, rl_beta=0.04).spec
    assert spec["objective"]["grpo"]["klCoefficient"] == 0.04
    assert spec["objective"]["grpo"]["graders"] == [{"name": "correct-1", "type": "http", "endpoint": "GRADER_URL"}]
    assert spec["training"]["globalBatchSize"] == 3


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"optimizer": "lion_8bit"}, "optimizer: the optimizer lion_8bit"),
        ({"optimizer": "galore_adamw"}, "optimizer: the optimizer galore_adamw"),
        ({"lr_scheduler": "one_cycle"}, "the schedule one_cycle"),
        ({"processor_kwargs": {"max_pixels": 9}}, "see data.maxImagePixels"),
        ({"plugins": ["mine.Plugin"]}, "the plugin mine.Plugin"),
        ({"dataset": {"type": "mine.strategy"}}, "datasets[0].type: the prompt strategy mine.strategy"),
        ({"dataset": {"type": {"format": "Q: {instruction}"}}}, "datasets[0].type.format: a custom prompt format"),
        ({"dataset": {"split": "train[:5%]"}}, "datasets[0].split"),
        ({"dataset": {"roles": {"user": ["customer"]}}}, "datasets[0].roles.user"),
        ({"dataset": {"roles_to_train": ["user"]}}, "datasets[0].roles_to_train"),
        ({"adapter": "lora", "lora_target_modules": r".*\.[0-3]\.q_proj"}, "regular expression"),
    ],
)
def test_what_changes_the_result_is_refused_by_name(axolotl, keys, named):
    assert named in axolotl(**keys).refusal()


def test_the_trainer_reads_every_name_that_is_said_to_be_recognized():
    for role, names in ROLES.items():
        for name in set(names) - {"function_call"}:
            for role_field in FIELDS["role"]:
                messages = read_messages([{role_field: name, field: "hi"} for field in FIELDS["content"]])[0]
                assert [(each["role"], each["content"]) for each in messages] == [(role, "hi")] * 3
