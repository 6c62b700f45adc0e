"""Loads a result with stock transformers and PEFT, for `lorakeet chat` and `lorakeet predict`.

torch and transformers are imported late, so that a mistake in the arguments is reported at once.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from lorakeet.api.objectives import OBJECTIVES
from lorakeet.api.reasons import JobError, Reason, exit_code
from lorakeet.api.spec_hash import fingerprint
from lorakeet.api.termination import printable
from lorakeet.api.uris import is_bucket
from lorakeet.local.results import LocalResult, cache_folder
from lorakeet.storage.bucket import open_with_own_credentials
from lorakeet_trainer.process.startup import silence_libraries
from lorakeet_trainer.runs.record import RunImages


@dataclass(frozen=True)
class ModelLocation:
    """The arguments of from_pretrained."""

    name: str
    revision: str | None = None
    trust_remote_code: bool | None = None
    """With None, transformers asks before it runs a model's own code."""

    @property
    def options(self) -> dict[str, Any]:
        return {"revision": self.revision, "trust_remote_code": self.trust_remote_code}


def say(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def run_command(main: Callable[[], None]) -> None:
    silence_libraries()
    try:
        main()
    except JobError as error:
        say(error.message)
        sys.exit(exit_code(error.reason))
    except KeyboardInterrupt:
        sys.exit(130)


def require_language_model(result: LocalResult, action: str) -> None:
    if OBJECTIVES[result.objective].head == "reward":
        message = f"{result.folder} is a reward model and cannot {action}. See its README for usage."
        raise JobError(Reason.INVALID_MODEL, message)


def locate(result: LocalResult, uri: str, revision: str | None, *, trust: bool | None = None) -> ModelLocation:
    """Downloads a base model that is in a bucket."""
    if not is_bucket(uri):
        return ModelLocation(uri.removeprefix("hf://"), revision, trust)
    if not result.record:
        raise JobError(Reason.NOT_FOUND, f"The base model {uri} is not reachable from here. Pass a copy with --base.")
    cache = cache_folder() / fingerprint(result.record["pins"]["model"])
    if missing := [name for name in result.record["model"]["files"] if not (cache / name).exists()]:
        say(f"Downloading {uri}")
        try:
            open_with_own_credentials(uri, 10).fetch_folder("", missing, cache)
        except JobError as error:
            raise JobError(
                error.reason, f"{error} Set credentials in the environment, or pass a copy with --base."
            ) from None
    return ModelLocation(str(cache), None, trust)


@contextmanager
def loading(what: object) -> Iterator[None]:
    from safetensors import SafetensorError
    from transformers import logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        has_code = "trust_remote_code" in str(error)
        problem = "It has its own code. If you trust it, pass --trust-remote-code." if has_code else str(error)[:400]
        raise JobError(Reason.INVALID_MODEL, f"{what} cannot be loaded: {problem}") from None


def load_config(location: ModelLocation) -> Any:
    from transformers import AutoConfig

    with loading(location.name):
        return AutoConfig.from_pretrained(location.name, **location.options)


def load_tokenizer(result: LocalResult, location: ModelLocation, config: Any) -> Any:
    """Returns the result's tokenizer with its chat template, or else the base model's."""
    from transformers import AutoTokenizer

    folder, template = result.tokenizer_folder, result.template
    if not (folder or template):
        say("No tokenizer was found, so the base model's chat template is used.")
    source = ModelLocation(str(folder), None, location.trust_remote_code) if folder else location
    with loading(f"The tokenizer of {source.name}"):
        # An adapter has no config.json, which takes part in choosing the tokenizer's class.
        tokenizer = AutoTokenizer.from_pretrained(source.name, config=config, **source.options)
    if template and not folder:
        tokenizer.chat_template = template
    return tokenizer


def stop_ids(result: LocalResult, location: ModelLocation, config: Any, tokenizer: Any) -> list[int]:
    """Returns the run's stop tokens, or else the tokenizer's EOS and those of the model's generation config."""
    from transformers import GenerationConfig

    if recorded := result.record.get("stopIds"):
        return list(recorded)
    ids = getattr(config.get_text_config(), "eos_token_id", None)
    with suppress(OSError):  # Not every model has a generation config.
        ids = GenerationConfig.from_pretrained(location.name, revision=location.revision).eos_token_id
    ids = [tokenizer.eos_token_id, *(ids if isinstance(ids, list) else [ids])]
    return list(dict.fromkeys(each for each in ids if each in tokenizer.added_tokens_decoder))


def load_model(
    location: ModelLocation, quantization: str = "none", *, images: bool = False, run: RunImages | None = None
) -> Any:
    """Loads in bf16 on the GPUs if there are any, and otherwise in fp32. `images` adds the vision tower."""
    import torch

    from lorakeet_trainer.models.auto_classes import training_class
    from lorakeet_trainer.models.quantization import quantization_options, quantize_weights_only
    from lorakeet_trainer.process.distributed import avoid_cudnn_attention

    avoid_cudnn_attention()
    config, on_gpu = load_config(location), torch.cuda.is_available()
    dtype = torch.bfloat16 if on_gpu else torch.float32
    with loading(location.name):
        options = quantization_options(config, quantization, dtype, run) | location.options
        options |= {"dtype": dtype, "device_map": "sequential" if on_gpu else "cpu", "use_kernels": False}
        model = training_class(config, images=images).from_pretrained(location.name, **options)
        quantize_weights_only(model)
    return model


def load_adapter(result: LocalResult, base: ModelLocation, *, images: bool = False) -> Any:
    from peft import PeftModel

    from lorakeet_trainer.models.methods.trainable_tokens import adapter_tokens

    run = RunImages.model_validate(result.record["images"]) if "images" in result.record else None
    model = load_model(base, result.quantization, images=images or bool(run), run=run)
    with loading(f"{result.folder} on {base.name}"):
        if size := adapter_tokens(result.folder).size:
            model.resize_token_embeddings(size)
        return PeftModel.from_pretrained(model, result.folder)
