"""The module that DeepSpeed wraps. It maps a micro-batch to its labels' log-probabilities, values, or both."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import torch
from torch.nn.utils.rnn import pad_sequence

from lorakeet.api.reasons import JobError, Reason
from lorakeet.api.spec_hardware import Attention
from lorakeet_trainer.data.batching.collate import MicroBatch
from lorakeet_trainer.models import value_head
from lorakeet_trainer.models.attention import hf_interface
from lorakeet_trainer.models.attention.kernel import Kernel
from lorakeet_trainer.models.attention.kernel_selection import KernelSelector, without_newer_flash
from lorakeet_trainer.models.fused.chunked_logprobs import LogitTransform, chunked_logprobs
from lorakeet_trainer.models.fused.patch import FusedLayers
from lorakeet_trainer.models.introspection import base_of, decoder_of, output_head
from lorakeet_trainer.models.recurrent.hf_interface import RecurrentLayers
from lorakeet_trainer.models.rope_scaling import LongRope
from lorakeet_trainer.planning.memory import head_chunk_rows

if TYPE_CHECKING:
    from lorakeet_trainer.models.vision.inputs import ImageInputs


class LogProbModel(torch.nn.Module):
    def __init__(self, model: Any, dtype: torch.dtype, neftune_alpha: float = 0.0, *, logits: bool = True) -> None:
        super().__init__()
        self.model = model
        self.dtype = dtype
        self._neftune_alpha, self._returns_logprobs = neftune_alpha, logits
        self.attention: Attention = "padded"
        self.config = model.config.get_text_config()
        self.logit_transform = LogitTransform.of(self.config)
        self.selector = KernelSelector(flash=False)
        self.kernels: list[Kernel[Any]] = []
        """The attention kernels that the last forward pass on a packed batch used."""
        self.recurrences = RecurrentLayers(model)
        self._context_slot = hf_interface.share_forward_context(decoder_of(self.base))
        self.fusion = FusedLayers()
        self.long_rope = LongRope(model)
        self.images: ImageInputs | None = None
        # transformers has no public getter for the implementation, and its SDPA does not support soft-capping.
        capped = getattr(self.config, "attn_logit_softcapping", None)
        self._padded_attention = "eager" if capped else model.config._attn_implementation

    @property
    def base(self) -> Any:
        return base_of(self.model)

    @cached_property
    def _head(self) -> tuple[Any]:  # In a tuple, so that torch does not register it as a second submodule.
        return (output_head(self.base),)

    @property
    def head(self) -> Any:
        return self._head[0]

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        decoder = decoder_of(self.base)
        # In training mode, some multimodal wrappers around the decoder require the inputs that mark image tokens.
        for child in self.base.children():
            if child is not decoder and decoder in set(child.modules()):
                child.training = False
        return self

    def autocast(self) -> torch.autocast:
        """Entered inside the forward pass, because DeepSpeed disables an autocast around the engine."""
        return torch.autocast(self.head.weight.device.type, self.dtype, enabled=self.dtype != torch.float32)

    def set_implementation(self, name: str) -> None:
        """A vision tower that is in use keeps its own attention."""
        self.model.set_attn_implementation({"": name, "text_config": name} if self.images else name)

    def set_attention(self, kind: Attention) -> None:
        self.attention = kind
        self.set_implementation(self._padded_attention if kind == "padded" else hf_interface.NAME)
        self.fusion.keep_only_tokens(None)
        self.recurrences.begin_pass(None)

    @contextmanager
    def padded_mode(self) -> Iterator[None]:
        """Lets `base` be called directly, with transformers' own attention."""
        attention = self.attention
        self.set_attention("padded")
        self.fusion.begin_pass()
        try:
            with self.autocast(), without_newer_flash():
                yield
        finally:
            self.set_attention(attention)

    def forward(self, batch: MicroBatch) -> torch.Tensor:
        """Returns logprobs or values, [labels], or both, [2, labels]. A label's value is the previous token's."""
        if batch.forward:
            return batch.forward(self, batch)
        (hidden, _), outputs = self.hidden_states(batch), []
        if self._returns_logprobs:
            chunk_rows = head_chunk_rows(hidden.device.type, len(batch.ids), len(self.head.weight))
            logprobs = chunked_logprobs(
                hidden.to(self.dtype), self.head, batch.targets, self.logit_transform, chunk_rows
            )
            outputs.append(logprobs)
        if (value_layer := getattr(self.base, value_head.NAME, None)) is not None:
            outputs.append(value_layer(hidden.float()).squeeze(1))
        return torch.stack(outputs).squeeze(0).index_select(-1, batch.labels)

    def hidden_states(self, batch: MicroBatch) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the head's input, [predictions, hidden_size], and the model's logits for the first token, [vocab]."""
        # Before the vision tower runs, so that the adapters' gradients come last, in the same order on every rank.
        self.fusion.begin_pass()
        tree = batch.layout.tree
        if self.attention == "padded":
            # Padding goes on the right, where no real token of a causal model can see it.
            ids = pad_sequence(list(batch.ids.split(batch.lengths)), batch_first=True)
            inputs = self.images.for_padded(ids, tree.ids) if self.images else {"input_ids": ids}
            hidden, logits = self._run(batch, **inputs)
            hidden = torch.cat([row[:length] for row, length in zip(hidden, batch.lengths, strict=True)])
            return hidden.index_select(0, batch.predictors), logits
        # These stay set after the forward pass, since gradient checkpointing recomputes layers.
        self.fusion.keep_only_tokens(batch.wanted if len(batch.wanted) < len(batch.ids) else None)
        self.recurrences.begin_pass(batch.layout)
        inputs, spans = {"input_ids": batch.ids[None], "position_ids": batch.layout.positions[None]}, None
        if self.images:
            inputs |= self.images.for_packed(batch.ids, tree.ids, self.images.tree_positions(tree))
            spans = self.images.spans(tree, batch.ids.device)
        self._context_slot[0] = context = hf_interface.ForwardContext(batch.layout, self.selector, spans)
        hidden, logits = self._run(batch, **inputs, tree=context)
        self.kernels = context.kernels
        return hidden.squeeze(0).index_select(0, batch.predictors), logits

    def _run(self, batch: MicroBatch, **inputs: Any) -> tuple[torch.Tensor, torch.Tensor]:
        """Runs the model's forward pass and captures the head's input, [rows, tokens, hidden_size].

        Only the first token goes through the head, so the full logits are never computed.
        """
        head_inputs: list[torch.Tensor] = []

        def capture(_: torch.nn.Module, args: tuple[torch.Tensor]) -> torch.Tensor:
            if args[0].dim() != 3:
                raise JobError(Reason.INVALID_MODEL, "This model predicts several tokens at once. Choose another.")
            head_inputs.append(args[0])
            return args[0][:1, :1].detach()

        def as_batch(per_token: torch.Tensor) -> torch.Tensor:  # [tokens] -> [1, tokens], or [rows, 1] if padded
            padded = self.attention == "padded"
            return torch.stack([row[:1] for row in per_token.split(batch.lengths)]) if padded else per_token[None]

        def add_noise(_: torch.nn.Module, __: object, embeddings: torch.Tensor) -> torch.Tensor:
            """NEFTune: uniform noise of up to alpha / sqrt(length * width), by each sequence's own length."""
            bound = self._neftune_alpha * (as_batch(batch.row_lengths)[..., None] * embeddings.shape[-1]).rsqrt()
            return embeddings + (torch.empty_like(embeddings).uniform_(-1, 1) * bound).to(embeddings.dtype)

        noisy = self.training and self._neftune_alpha
        with (
            self.head.register_forward_pre_hook(capture),
            self.base.get_input_embeddings().register_forward_hook(add_noise) if noisy else nullcontext(),
            nullcontext() if batch.long_rope_mask is None else self.long_rope.by_row(as_batch(batch.long_rope_mask)),
            self.autocast(),
        ):
            logits = self.model(**inputs, use_cache=False).logits
        return head_inputs[0], logits[0, 0]
