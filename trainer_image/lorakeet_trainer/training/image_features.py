"""Encodes each image of a run once, before the first step, if the vision tower is frozen.

The ranks share the work, and each node keeps all features on its disk. They are also uploaded to the run folder, so a
later attempt encodes only what is missing. An image that is not in the cache is encoded whenever it is used.
"""

import logging
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from lorakeet.api.spec_hash import fingerprint
from lorakeet_trainer.data.dataset import TokenDataset
from lorakeet_trainer.data.image_tokens import distinct_images
from lorakeet_trainer.ipc import Activity, Computed, WorkerConfig
from lorakeet_trainer.models.vision.feature_cache import is_intact, write_features
from lorakeet_trainer.models.vision.inputs import ImageInputs
from lorakeet_trainer.planning.memory import MAX_FEATURE_CACHE_BYTES
from lorakeet_trainer.process.distributed import RankGroup
from lorakeet_trainer.process.versions import installed_versions
from lorakeet_trainer.runs.directory import FEATURES
from lorakeet_trainer.training.launcher_client import LauncherClient
from lorakeet_trainer.training.schedule import used_rows

log = logging.getLogger(__name__)

_FILE_IMAGES, _FILE_BYTES = 64, 256 << 20


def _files(config: WorkerConfig, tokens: TokenDataset, sizes: np.ndarray) -> Iterator[list[int]]:
    """Yields the images of each file. They depend on neither the ranks nor the step, so every attempt agrees."""
    assert config.images
    sample = set(distinct_images(np.array(config.images.sample, np.uint32)))
    groups = [tokens.images_of(tokens.validation) | sample]
    if not (config.resume and config.resume.evaluate_only):
        groups.append(tokens.images_of(used_rows(config.spec.training, tokens.train, config.plan.total_steps)))
    if config.spec.data.test:
        test = tokens.open_test()
        groups.append(test.images_of(test.validation))
    seen, total = set[int](), 0
    for group in groups:
        file, file_bytes = list[int](), 0
        for number in sorted(group - seen):
            if (total := total + int(sizes[number])) > MAX_FEATURE_CACHE_BYTES:
                break
            if file and (len(file) == _FILE_IMAGES or file_bytes + sizes[number] > _FILE_BYTES):
                yield file
                file, file_bytes = [], 0
            file.append(number)
            file_bytes += int(sizes[number])
        if file:
            yield file
        seen |= group


def _encode(images: ImageInputs, numbers: list[int], group: RankGroup, launcher: LauncherClient) -> dict[str, Tensor]:
    """Returns this rank's share. All ranks make the same number of calls, as ZeRO-3 requires."""
    own, features = numbers[group.rank :: group.size], dict[str, Tensor]()
    spare = numbers[: -(-len(numbers) // group.size) - len(own)] if images.sharded else []
    for number, encoded in zip(own + spare, images.tower.encode(own + spare), strict=True):
        launcher.heartbeat()
        if number in own:
            features[images.tower.archive.digest(number)] = encoded.cpu()
    return features


def _gather_on_nodes(features: dict[str, Tensor], writers: range, group: RankGroup) -> dict[str, Tensor]:
    """Returns all ranks' features on the ranks in `writers`."""
    shares = [features] * group.size
    for writer in writers if group.size > 1 else ():
        dist.gather_object(features, shares if group.rank == writer else None, writer, group.cpu_group)
    return dict(chain.from_iterable(share.items() for share in shares))


@torch.no_grad()
def cache_features(
    images: ImageInputs, config: WorkerConfig, tokens: TokenDataset, group: RankGroup, launcher: LauncherClient
) -> None:
    if images.tower.is_trained:
        return
    assert config.sizes
    assert config.sizes.model.vision
    archive, writers = images.tower.archive, range(0, group.size, config.spec.resources.ranks_per_node)
    sizes = archive.tokens * config.sizes.model.vision.features * images.tower.dtype.itemsize
    files, done, encoded = list(_files(config, tokens, sizes)), 0, 0
    settings = [str(images.tower.dtype), installed_versions(("transformers", "pillow"))]
    for numbers in files:
        name = f"{fingerprint([settings, archive.digests[numbers].tolist()])}.npz"
        file: Path = (config.features or config.staging) / name
        lacks = torch.tensor(int(group.rank in writers and not is_intact(file)), device=group.device)
        launcher.heartbeat()
        if group.all_sum(lacks):
            if group.rank == 0:
                launcher.send(Activity(text=f"Encoding the images: {done:,}/{sum(map(len, files)):,}"))
            features = _gather_on_nodes(_encode(images, numbers, group, launcher), writers, group)
            file, encoded = config.staging / FEATURES / name, encoded + len(numbers)
            if group.rank in writers:
                write_features(file, features)
            if group.rank == 0 and all(each.isfinite().all() for each in features.values()):
                launcher.send(Computed(file=file, name=f"{FEATURES}/{name}", optional=True))
        images.cache.add(file, numbers)
        done += len(numbers)
    group.barrier(launcher.heartbeat)  # The node's other ranks read what its first rank has written.
    if group.rank == 0:
        log.info("Encoded %d images, and reused the stored features of %d.", encoded, done - encoded)
