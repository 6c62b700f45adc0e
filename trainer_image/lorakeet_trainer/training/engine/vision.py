"""Gives a rank's models their images."""

from lorakeet.storage.layout import TOKENIZER
from lorakeet_trainer.data.images.archive import ImageArchive
from lorakeet_trainer.ipc import WorkerConfig
from lorakeet_trainer.models.logprob_model import LogProbModel
from lorakeet_trainer.models.vision.inputs import ImageInputs
from lorakeet_trainer.models.vision.probe import check_images
from lorakeet_trainer.models.vision.processor import load_processor
from lorakeet_trainer.models.vision.tower import Tower
from lorakeet_trainer.process.distributed import RankGroup


def add_images(policy: LogProbModel, config: WorkerConfig, group: RankGroup) -> None:
    """The processor is the one that will be exported."""
    processor = load_processor(config.tokens / TOKENIZER, trust_remote_code=config.spec.model.trust_remote_code)
    tower = Tower(policy.base, processor, ImageArchive.open(config.tokens), policy.dtype)
    policy.images = ImageInputs(policy.base, tower, sharded=config.plan.zero_stage == 3 and group.size > 1)


def probe_images(policy: LogProbModel, config: WorkerConfig, group: RankGroup) -> list[str]:
    assert config.images
    return check_images(policy, config.images.sample, config.spec.runtime.attention, group)


def share_images(reference: LogProbModel, policy: LogProbModel) -> None:
    """The reference model reads the policy's cached features. If those are trained, it runs its own tower."""
    images = policy.images
    assert images
    tower = images.tower
    own_tower = Tower(reference.base, tower.processor, tower.archive, tower.dtype) if tower.is_trained else tower
    reference.images = ImageInputs(reference.base, own_tower)
    reference.images.cache = images.cache
    names = [name for name, module in policy.base.named_modules() if module in images.bidirectional]
    reference.images.bidirectional = set(map(reference.base.get_submodule, names))
