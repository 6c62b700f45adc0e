"""What images cost: memory as planned, no token twice, and nothing for a job without them."""

import subprocess
import sys

import numpy as np
import pytest
import torch

from lorakeet_trainer.data.batching.collate import collate
from lorakeet_trainer.data.dataset import TokenDataset, TokenSequence
from lorakeet_trainer.data.image_tokens import image_numbers
from lorakeet_trainer.export.vllm_compat import TOWER_WARNING, serving_warnings
from lorakeet_trainer.models.fused.patch import patch_model
from lorakeet_trainer.models.load import load_base
from lorakeet_trainer.models.logprob_model import LogProbModel
from lorakeet_trainer.models.methods.apply import apply_method
from lorakeet_trainer.models.profiling.live_bytes import ALL, LiveBytes
from lorakeet_trainer.models.vision.feature_cache import is_intact
from lorakeet_trainer.models.vision.inputs import ImageInputs
from lorakeet_trainer.planning.memory import estimate
from lorakeet_trainer.training import image_features
from lorakeet_trainer.training.engine.memory_plan import apply_plan
from lorakeet_trainer.training.engine.vision import add_images, probe_images
from tests.support.jobs import make_order
from tests.support.pods import checked
from tests.support.steps import CPU
from tests.support.vision import ROWS, chat, data_url, image_spec, picture, save_tiny_vlm
from tests.support.whole_job import staged


def configured(folder, base, rows=ROWS, **changes):
    order, _ = checked(make_order(image_spec(folder, base, rows, **changes)), folder)
    return staged(order, folder).worker_config


def loaded(config):
    base = load_base(config.model, config.spec, config.plan, CPU.device, images=config.images)
    model = LogProbModel(apply_method(base, config.spec, naming=config.naming), torch.float32).eval()
    model.fusion = patch_model(model.base, torch.float32, CPU.device, sharded=False)
    add_images(model, config, CPU)
    model.set_attention("sdpa")
    return model


@pytest.fixture(scope="module")
def config(tmp_path_factory, tiny_vlm):
    return configured(tmp_path_factory.mktemp("job"), tiny_vlm)


def test_rows_about_one_image_share_it_and_rows_about_two_do_not(config):
    tokens = TokenDataset.open(config.tokens)
    same, different = (collate(tokens.sequences(rows), CPU.device).layout.tree for rows in ([0, 1], [0, 2]))
    assert np.bincount(image_numbers(same.ids)).tolist() == [9]
    assert np.bincount(image_numbers(different.ids)).tolist() == [9, 9]


@pytest.mark.parametrize("trained", [False, True])
def test_the_memory_plan_covers_the_tower(tmp_path, trained):
    tower = {"hidden_size": 96, "intermediate_size": 384, "num_hidden_layers": 6, "image_size": 96}
    base = save_tiny_vlm(tmp_path / "base", "gemma3", tower=tower, size={"height": 96, "width": 96})
    rows = [chat("<image>", "a", images=[data_url(picture(seed))]) for seed in range(6)]
    config = configured(tmp_path, base, rows, method={"trainVisionTower": trained})
    model, batch = loaded(config).train(), collate(TokenDataset.open(config.tokens).sequences(range(6)), CPU.device)
    apply_plan(config.plan, model)
    with LiveBytes() as live:
        model(batch).sum().backward()

    def planned(sizes):
        memory = estimate(config.spec, config.plan.replace(micro_batch_tokens=len(batch.ids)), sizes)
        return (memory.activation_bytes + memory.working_bytes) / live.peak[ALL]

    assert 0.9 < planned(config.sizes) < 3  # The plan allows for a batch of only image tokens, and here half are.
    assert planned(config.sizes.replace(model=config.sizes.model.replace(vision=None))) < 0.5


def test_an_adapted_tower_warns_that_vllm_may_ignore_it(config):
    spec = config.spec.replace(method=config.spec.method.replace(train_vision_tower=True))
    merging = spec.replace(output=spec.output.replace(merge=True))
    found = [serving_warnings(each, config.trained_tokens) for each in (config.spec, spec, merging)]
    assert found == [[], [TOWER_WARNING], []]


def test_wrong_positions_in_the_tree_fall_back_to_padded_batches(config, monkeypatch):
    model = loaded(config)
    assert (probe_images(model, config, CPU), model.attention) == ([], "sdpa")
    monkeypatch.setattr(ImageInputs, "row_positions", lambda *_: None)
    (warning,) = probe_images(model, config, CPU)
    assert (model.attention, "different results from transformers" in warning) == ("padded", True)


def test_a_completion_may_hold_the_placeholder_token(config):
    model, (row,) = loaded(config), TokenDataset.open(config.tokens).sequences([0])
    sampled = TokenSequence.from_completion(row.ids, [model.images.token_id, 5])
    assert model(collate([sampled], CPU.device)).isfinite().tolist() == [True, True]


class Launcher(list):
    send = list.append

    def heartbeat(self):
        pass


def test_damaged_features_are_encoded_again_and_those_past_the_limit_when_needed(config, monkeypatch, tmp_path, caplog):
    model, tokens, group = loaded(config), TokenDataset.open(config.tokens), Alone(0, 1, CPU.device)
    batch, config = collate(tokens.sequences(tokens.train), CPU.device), config.replace(staging=tmp_path)
    monkeypatch.setattr(image_features, "MAX_FEATURE_CACHE_BYTES", 2 * 9 * 64 * 4)  # Two of the four images.
    with torch.no_grad(), caplog.at_level("INFO"):
        expected = model(batch)
        image_features.cache_features(model.images, config, tokens, group, events := Launcher())
        first, second = (each.file for each in events if each.event == "computed")
        content = bytearray(first.read_bytes())
        content[len(content) // 2] ^= 1
        first.write_bytes(content)
        model = loaded(config)
        probe_images(model, config, CPU)
        image_features.cache_features(model.images, config.replace(features=second.parent), tokens, group, Launcher())
        assert torch.equal(model(batch), expected)
    assert "Encoded 1 images, and reused the stored features of 1." in caplog.text
    assert ([number in model.images.cache for number in range(4)], is_intact(first)) == (
        [True, True, False, False],
        True,
    )


class Alone(type(CPU)):
    def barrier(self, _):
        pass


@pytest.mark.long
def test_a_job_without_images_imports_no_processor_and_no_decoder():
    modules = "training.loop", "preflight.run", "preflight.model", "export.verify", "launcher.supervisor"
    code = "".join(f"import lorakeet_trainer.{name}; " for name in modules) + "import sys; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert [name for name in loaded if "models.vision." in name or "images.decode" in name] == [
        "lorakeet_trainer.models.vision.parts"
    ]
