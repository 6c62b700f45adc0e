"""Random models and rows, and a trainer built on them the same way that a rank builds it."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate import init_empty_weights
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from lorakeet.api.base import Json
from lorakeet.api.plan import Plan
from lorakeet.api.spec import Spec
from lorakeet.protocol.trainer_config import TrainerConfig
from lorakeet_trainer.data.dataset import PackedRows, TokenDataset, TokenSequence, TokenWriter
from lorakeet_trainer.data.types import Tokens
from lorakeet_trainer.gpu_check.checks import UnavailableError
from lorakeet_trainer.ipc import WorkerConfig
from lorakeet_trainer.launcher.download_inputs import download_inputs
from lorakeet_trainer.models.attention.kernel_selection import activate_newer_flash, deactivate_newer_flash
from lorakeet_trainer.models.load import DTYPES
from lorakeet_trainer.models.methods.apply import apply_method, count_parameters
from lorakeet_trainer.models.profiling.live_bytes import ALL, LiveBytes
from lorakeet_trainer.models.profiling.model_profile import profile_model
from lorakeet_trainer.planning.memory import estimate
from lorakeet_trainer.planning.sizes import Sizes
from lorakeet_trainer.preflight.run import preflight
from lorakeet_trainer.process.distributed import RankGroup
from lorakeet_trainer.runs.directory import open_run_folder
from lorakeet_trainer.runs.run_id import with_resolved_defaults
from lorakeet_trainer.training.engine.deepspeed_engine import adamw
from lorakeet_trainer.training.engine.setup import MakeOptimizer, TrainState, build_train_state
from lorakeet_trainer.training.engine.step import StepMetrics, take_step
from lorakeet_trainer.training.objectives.sft import rank_batch_of

RANK, VOCABULARY = 16, 512
_SIZE_FIELDS = ["hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"]
_SIZE_FIELDS += ["head_dim", "vocab_size"]
# Qwen3 0.6B and Llama 3.1 8B. On a CPU, the same families at a toy size.
_SHAPES = {"0.6B": ("qwen3", 1024, 3072, 28, 16, 8, 128, 151936), "8B": ("llama", 4096, 14336, 32, 32, 8, 128, 128256)}
_TOY = (128, 384, 4, 4, 2, 32, VOCABULARY)
_TOY_GPU_BYTES = (1 << 30) + (14 << 20)  # The planner reserves 1 GiB, so a long row just fits.
_TINY = (128, 256, 2, 4, 2, 64, VOCABULARY)


def _config(family: str, sizes: Any, **others: Any) -> Any:
    tokens = {"bos_token_id": None, "eos_token_id": 0, "pad_token_id": None, "max_position_embeddings": 1 << 17}
    return AutoConfig.for_model(family, **dict(zip(_SIZE_FIELDS, sizes, strict=True)) | tokens | others)


def tiny_config(family: str, **settings: Any) -> Any:
    return _config(family, _TINY, initializer_range=0.05, **settings)


def _reset_flash_attention() -> None:
    deactivate_newer_flash()
    activate_newer_flash.cache_clear()


def tokenizer(**options: Any) -> Any:
    """A word-level tokenizer whose words are the numbers below VOCABULARY."""
    backend = Tokenizer(models.WordLevel({"</s>": 0} | {str(each): each for each in range(1, VOCABULARY)}, "</s>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", pad_token="</s>", **options)


def random_rows(lengths: list[int], shared: int = 0, seed: int = 0) -> list[TokenSequence]:
    """Rows with these numbers of input tokens. All share the first `shared` tokens; every later token is a label."""
    rng, rows = np.random.default_rng(seed), []
    prefix = rng.integers(1, VOCABULARY, shared)
    for number, length in enumerate(lengths):
        ids = np.concatenate([prefix, [number + 1], rng.integers(1, VOCABULARY, length - shared)])
        rows.append(TokenSequence(ids.astype(np.uint32), (np.arange(length + 1) > shared).astype(np.uint8)))
    return rows


@dataclass(frozen=True)
class Trainer:
    state: TrainState
    config: WorkerConfig
    group: RankGroup

    def step(self, rows: list[TokenSequence], lr: float = 1e-5, plan: Plan | None = None) -> StepMetrics:
        return take_step(self.state.engine, rank_batch_of(rows, plan or self.state.plan, self.group), self.group, lr)


@dataclass
class Machine:
    group: RankGroup
    folder: Path
    _large: dict[str, Trainer] = field(default_factory=dict)

    @property
    def device(self) -> torch.device:
        return self.group.device

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def precision(self) -> str:
        return "bf16" if not self.on_gpu or torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"

    @property
    def row_tokens(self) -> int:
        return 4096 if self.on_gpu else 192

    def require_memory(self, gibibytes: int) -> None:
        if self.on_gpu and torch.cuda.get_device_properties(self.device).total_memory < gibibytes << 30:
            raise UnavailableError(f"This check needs a GPU with {gibibytes} GiB.")

    def tiny_model(self, family: str = "llama", **settings: Any) -> Path:
        if not (folder := self.folder / family).exists():
            torch.manual_seed(0)
            AutoModelForCausalLM.from_config(tiny_config(family, **settings)).save_pretrained(folder)
            tokenizer().save_pretrained(folder)
        return folder

    def large_config(self, shape: str) -> Any:
        self.require_memory(39 if shape == "8B" else 14)
        family, *sizes = _SHAPES[shape]
        return _config(family, sizes if self.on_gpu else _TOY, tie_word_embeddings=shape == "0.6B")

    def large_model(self, shape: str) -> Any:
        with self.device:
            return AutoModelForCausalLM.from_config(self.large_config(shape), dtype=DTYPES[self.precision]).eval()

    def large_trainer(self, shape: str) -> Trainer:
        """Returns a cached trainer, with the plan that a rank would fit to this GPU."""
        if shape not in self._large:
            _reset_flash_attention()
            self.large_config(shape).save_pretrained(folder := self.folder / shape)
            worker_config = self.worker_config(folder, random_rows([self.row_tokens] * 4), profiled=True)
            tokens = TokenDataset.open(worker_config.tokens)
            state = build_train_state(worker_config, tokens, self.group, load=lambda *_, **__: self.large_model(shape))
            self._large[shape] = Trainer(state, worker_config, self.group)
        return self._large[shape]

    def trainer(self, worker_config: WorkerConfig, optimizer: MakeOptimizer = adamw) -> Trainer:
        _reset_flash_attention()
        state = build_train_state(worker_config, TokenDataset.open(worker_config.tokens), self.group, optimizer)
        return Trainer(state, worker_config, self.group)

    def worker_config(
        self, model: Path, rows: list[TokenSequence], *, profiled: bool = False, **changes: Any
    ) -> WorkerConfig:
        """`changes` sets plan fields, or `quantization`. `profiled` adds preflight's sizes and memory estimate."""
        values: Json = {
            "model": {"uri": str(model), "quantization": changes.pop("quantization", "none")},
            "data": {"train": [{"uri": "unused"}]},
            "method": {"lora": {"rank": RANK}},
            "training": {"maxGradNorm": 0, "globalBatchSize": len(rows)},
            "runtime": {"attention": changes.get("attention"), "precision": changes.get("precision", self.precision)},
        }
        spec = with_resolved_defaults(Spec.model_validate(values))
        with init_empty_weights():
            empty = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model))
        empty.tie_weights()
        with init_empty_weights():
            empty = apply_method(empty, spec)
        counts, longest = count_parameters(empty), max(len(row.ids) - 1 for row in rows)
        settings = {"precision": self.precision, "zero_stage": 0, "gradient_checkpointing": False, "ranks": 1}
        settings |= {"micro_batch_tokens": longest, "total_steps": 1, "scratch_bytes": 0, "device": self.device.type}
        plan = Plan.model_validate(
            settings | changes | {"trainable_parameters": counts.trainable, "total_parameters": counts.total}
        )
        sizes = Sizes(model=profile_model(empty, spec), longest=longest, longest_row=longest) if profiled else None
        packed, writer = PackedRows(), TokenWriter(tokens := self.folder / f"tokens-{len(list(self.folder.iterdir()))}")
        for row in rows:
            packed.add([Tokens(row.ids.tolist(), row.loss_mask.tobytes())])
        writer.append(packed)
        writer.finish(np.arange(len(rows)), np.arange(0))
        return WorkerConfig(
            spec=spec,
            plan=plan.replace(memory=sizes and estimate(spec, plan, sizes)),
            sizes=sizes,
            gpu_bytes=None if self.on_gpu else _TOY_GPU_BYTES,
            base_name="random",
            model=model,
            tokens=tokens,
            staging=self.folder,
            stop_ids=[0],
        )

    def after_preflight(self, spec: Json, gpus: int) -> TrainerConfig:
        job = Spec.model_validate(spec | {"resources": {"gpusPerNode": gpus}})
        output = str(self.folder / "runs")
        config = TrainerConfig(namespace="default", name="check", job_name="check", spec=job, output=output, local=True)
        pod_status = preflight(config, Path(tempfile.mkdtemp(dir=self.folder)))
        return config.replace(run_id=pod_status.run_id, pins=pod_status.pins, plan=pod_status.plan)

    def downloaded(self, config: TrainerConfig) -> WorkerConfig:
        assert config.run_id
        folder, scratch = open_run_folder(config, config.run_id), Path(tempfile.mkdtemp(dir=self.folder))
        return download_inputs(config, folder, scratch, print, first_node=True).worker_config

    @contextmanager
    def peak_bytes(self) -> Iterator[list[int]]:
        """Yields a list that afterwards holds the peak bytes of live tensors, above those alive at the start."""
        peak: list[int] = []
        if self.on_gpu:
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            yield peak
            peak.append(torch.cuda.max_memory_allocated() - before)
        else:
            with LiveBytes() as live:
                yield peak
            peak.append(live.peak[ALL])
