from pathlib import Path

import pytest

PAIRS = {"ranking": True, "columns": {"prompt": "q", "chosen": "good", "rejected": "bad"}}


def test_llama_factorys_defaults_are_written_where_ours_differ(llama_factory):
    assert llama_factory().spec == {
        "model": {"uri": "hf://acme/base"},
        "data": {
            "train": [{"uri": "./data/rows.json"}],
            "validationFraction": 0,
            "maxLength": 2048,
            "onTooLong": "truncate",
            "onInvalidRow": "skip",
        },
        "objective": {"type": "sft"},
        "method": {"type": "lora", "lora": {"rank": 8}},
        "training": {
            "epochs": 3,
            "globalBatchSize": 8,
            "learningRate": 5e-5,
            "schedule": "linear",
            "warmupRatio": 0,
            "seed": 42,
        },
    }


@pytest.mark.parametrize(
    ("keys", "entry", "objective", "columns"),
    [
        (
            {},
            {"columns": {"prompt": "q", "query": "more", "response": "a"}},
            {"type": "sft"},
            {"prompt": "q", "input": "more", "completion": "a"},
        ),
        ({"stage": "pt"}, {"columns": {"prompt": "body"}}, {"type": "pretrain"}, {"text": "body"}),
        (
            {"stage": "dpo", "pref_loss": "simpo", "simpo_gamma": 1},
            PAIRS,
            {"type": "simpo", "simpo": {"beta": 0.1, "gamma": 1}},
            PAIRS["columns"],
        ),
        (
            {"stage": "kto", "kto_rejected_weight": 2},
            {"formatting": "sharegpt", "columns": {"messages": "turns", "kto_tag": "ok"}},
            {"type": "kto", "kto": {"beta": 0.1, "undesirableWeight": 2}},
            {"messages": "turns", "label": "ok"},
        ),
    ],
)
def test_a_stage_and_its_columns(llama_factory, keys, entry, objective, columns):
    spec = llama_factory(entry=entry, **keys).spec
    assert (spec["objective"], spec["data"]["train"][0]["columns"]) == (objective, columns)


def test_a_ppo_step_samples_the_whole_buffer(llama_factory):
    spec = llama_factory(stage="ppo", reward_model="saves/rm", ppo_buffer_size=2, lora_dropout=0.1).spec
    ppo = spec["objective"]["ppo"]
    assert (ppo["rewardModel"], ppo["miniBatches"], ppo["epochs"]) == ({"uri": "./saves/rm"}, 2, 4)
    assert (spec["training"]["globalBatchSize"], spec["method"]["lora"]) == (16, {"rank": 8})


def test_a_hub_dataset_keeps_its_train_split_in_validation(llama_factory):
    data = llama_factory(entry={"hf_hub_url": "acme/rows", "num_samples": 50}, eval_dataset="rows", max_samples=70)
    assert data.spec["data"]["validation"] == [{"uri": "hf://acme/rows", "split": "train", "maxRows": 50}]


def test_row_and_template_settings(llama_factory):
    spec = llama_factory(template="qwen3_nothink", mask_history=True, default_system="Be brief.").spec
    assert spec["model"]["chatTemplate"] == {"kwargs": {"enable_thinking": False}}
    assert (spec["data"]["trainOn"], spec["data"]["systemPrompt"]) == ("lastAnswer", "Be brief.")
    assert llama_factory(train_on_prompt=True).spec["data"]["trainOnPrompts"]


def test_eval_steps_count_only_with_the_steps_strategy(llama_factory):
    assert "evaluation" not in llama_factory(val_size=0.1, eval_steps=20).spec
    assert llama_factory(val_size=0.1, eval_steps=20, eval_strategy="steps").spec["evaluation"] == {"everySteps": 20}


def test_a_minimum_learning_rate_becomes_a_ratio(llama_factory):
    result = llama_factory(lr_scheduler_type="cosine_with_min_lr", lr_scheduler_kwargs={"min_lr": 5e-6})
    assert result.spec["training"]["finalLearningRateRatio"] == 0.1


def test_an_existing_adapter_keeps_its_own_settings(llama_factory):
    spec = llama_factory(adapter_name_or_path="acme/adapter", lora_rank=4).spec
    assert (spec["model"]["adapter"], spec["method"]) == ({"uri": "hf://acme/adapter"}, {"type": "lora"})


def test_dataset_info_can_be_given_and_its_files_are_beside_it(llama_factory):
    assert "--dataset-info" in llama_factory(dataset_dir="elsewhere").error()
    Path("mine").mkdir()
    Path("mine/info.json").write_text('{"rows": {"file_name": "a.jsonl"}}')
    assert llama_factory("--dataset-info=mine/info.json").spec["data"]["train"] == [{"uri": "./mine/a.jsonl"}]


def test_images_and_their_settings_are_carried(llama_factory):
    entry = {"formatting": "sharegpt", "columns": {"messages": "chat", "images": "pictures"}}
    spec = llama_factory(entry=entry, image_max_pixels=262144, freeze_vision_tower=False).spec
    assert spec["data"]["train"][0]["columns"] == {"messages": "chat", "image": "pictures"}
    assert (spec["data"]["maxImagePixels"], spec["method"]["trainVisionTower"]) == (262144, True)
    assert "maxImagePixels" not in llama_factory(image_max_pixels=262144).spec["data"]


def test_a_feature_that_is_off_is_needless(llama_factory):
    assert "use_galore, galore_rank" in llama_factory(use_galore=False, galore_rank=4).under("Needless here")


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"use_galore": True, "galore_rank": 4}, "use_galore, galore_rank: GaLore"),
        ({"finetuning_type": "oft"}, "the method oft"),
        ({"entry": {"columns": {"videos": "clips"}}}, "dataset_info.rows.columns.videos: video"),
        ({"freeze_vision_tower": False}, "training a vision tower without images"),
        ({"entry": {"tags": {"user_tag": "customer"}}}, "dataset_info.rows.tags.user_tag"),
        ({"entry": {"colums": {"prompt": "q"}}}, "dataset_info.rows.colums: unknown"),
        ({"stage": "dpo", "entry": PAIRS, "pref_loss": "hinge"}, "the loss hinge"),
        ({"adapter_name_or_path": "a/b,c/d"}, "merging adapters"),
        ({"lora_rnk": 4}, "did you mean lora_rank?"),
    ],
)
def test_what_changes_the_result_is_refused_by_name(llama_factory, keys, named):
    assert named in llama_factory(**keys).refusal()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"dataset": "rowz"}, "dataset names rowz, which data/dataset_info.json does not describe; perhaps you meant"),
        ({"do_train": False}, "trains nothing"),
        ({"stage": "dpo"}, "dataset_info.rows.ranking must be true"),
    ],
)
def test_a_config_that_llama_factory_could_not_train_is_an_error(llama_factory, keys, message):
    assert message in llama_factory(**keys).error()
