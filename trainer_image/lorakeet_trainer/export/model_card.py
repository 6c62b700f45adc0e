"""Renders the model card, the README.md next to an adapter or a full model."""

import re
import textwrap

import yaml

from lorakeet.api.base import Json
from lorakeet.storage.layout import TOKENIZER
from lorakeet_trainer.export.tokenizer import GENERATION_CONFIG
from lorakeet_trainer.export.vllm_compat import TOWER_WARNING, vllm_incompatibilities, vllm_rank
from lorakeet_trainer.planning.sizes import UNPACKED
from lorakeet_trainer.runs.record import RunRecord
from lorakeet_trainer.storage.model_download import hub_name


def _code_block(text: str) -> str:
    """A Markdown code block. It is indented rather than fenced, so that user-supplied text cannot close it."""
    return textwrap.indent(text.strip("\n"), "    ", lambda _: True)


def _active_variant(section: Json) -> Json:
    return {key: value for key, value in section.items() if key in ("type", section["type"])}


def model_card(record: RunRecord, uri: str, adapter_config: Json | None) -> str:
    model = record.spec["model"]
    hub_id = hub_name(model["uri"])
    header = {"library_name": "peft" if adapter_config else "transformers", "tags": ["lorakeet"]}
    facts = {
        "location": uri,
        "base": model["uri"],
        "baseRevision": record.pins.model,
        "quantization": model["quantization"],
        "dataDigest": record.pins.data,
        "rows": record.data.rows,
        "step": record.chosen_step,
        "evaluation": [score.to_json() for score in record.measurements.status_scores()] if record.measurements else [],
        "objective": _active_variant(record.spec["objective"]),
        "method": _active_variant(record.spec["method"]),
        "training": record.spec["training"],
    }
    if not adapter_config and (record.spec["method"]["type"] == "lora" or record.model_dtype):
        # The scores were computed before merging and rounding, which change them.
        facts["evaluation"] = "Not measured on these files. The run's run.json has the scores from before the export."
    if model.get("adapter"):
        facts |= {"method": {"type": "lora"}, "continues": model["adapter"]["uri"]}
    load, serve = _adapter_snippets(record, hub_id, adapter_config) if adapter_config else _model_snippets(model)
    if adapter_config and f"{TOKENIZER}/{GENERATION_CONFIG}" in record.prepared:
        load = load.replace("AutoTokenizer", "AutoTokenizer, GenerationConfig", 1)
        load += 'model.generation_config = GenerationConfig.from_pretrained("path/to/adapter")\n'
    if record.objective.head == "reward":
        load, serve = _as_classifier(load), "# Use it in a PPO job, as objective.ppo.rewardModel."
    load = load.replace("import AutoModelForCausalLM", f"import {record.naming.auto_class}")
    load = load.replace("= AutoModelForCausalLM.", f"= {record.naming.auto_class}.")
    if record.images:
        load = load.replace("tokenizer = ", "processor = ").replace("AutoTokenizer", "AutoProcessor")
        if adapter_config and record.footprint.vision and record.footprint.vision.trained:
            serve += f"\n# {TOWER_WARNING}"
        if adapter_config and record.spec["data"].get("maxImagePixels"):
            serve += "\n# vLLM uses the base's processor. Pass the adapter's size limit in --mm-processor-kwargs."
    return f"""---
{yaml.safe_dump(header | ({"base_model": hub_id} if hub_id else {}))}---

# {"LoRA adapter" if adapter_config else "Model"} {record.run_id}

Trained by Lorakeet. The run's `run.json` records everything needed to reproduce it.

{_code_block(yaml.safe_dump(facts, sort_keys=False))}

## Load

{_code_block(load)}

## Serve

{_code_block(serve)}
"""


def _as_classifier(load: str) -> str:
    load = re.sub(r"(AutoModelForCausalLM.from_pretrained\(.*)\)", r"\1, num_labels=1)", load)
    return (
        load.replace("ForCausalLM", "ForSequenceClassification")
        + """
chat = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hi."}]
score = model(**tokenizer.apply_chat_template(chat, return_tensors="pt")).logits.item()
"""
    )


def _model_snippets(model: Json) -> tuple[str, str]:
    trust = model["trustRemoteCode"]
    load = f"""
from transformers import AutoModelForCausalLM, AutoTokenizer

model = AutoModelForCausalLM.from_pretrained("path/to/model"{", trust_remote_code=True" * trust})
tokenizer = AutoTokenizer.from_pretrained("path/to/model")
"""
    return load, "vllm serve path/to/model" + " --trust-remote-code" * trust


def _adapter_snippets(record: RunRecord, hub_id: str | None, config: Json) -> tuple[str, str]:
    model = record.spec["model"]
    bnb_arguments = {
        "nf4": 'load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True',
        "int8": "load_in_8bit=True",  # Stock bitsandbytes also quantizes inputs, so keep its outlier threshold.
    }.get(model["quantization"])
    if bnb_arguments and record.images:
        bnb_arguments += f", llm_int8_skip_modules={record.images.unquantized}"
    arguments = [f'"{hub_id}", revision="{record.pins.model}"' if hub_id else '"path/to/base"']
    settings = f"BitsAndBytesConfig({bnb_arguments})" if bnb_arguments else ""
    if unpacked := UNPACKED.get(record.footprint.stored_format or ""):
        settings = f"{unpacked}(dequantize=True)"
    arguments += [f"quantization_config={settings}"] * bool(settings)
    size = record.trained_tokens.size
    resize = f"\nbase.resize_token_embeddings({size}, mean_resizing=False)" if size else ""
    arguments += ["trust_remote_code=True"] * model["trustRemoteCode"]
    load = f"""
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer{settings and ", " + settings.partition("(")[0]}

base = AutoModelForCausalLM.from_pretrained({", ".join(arguments)}){resize}
model = PeftModel.from_pretrained(base, "path/to/adapter")
tokenizer = AutoTokenizer.from_pretrained("path/to/adapter")
"""
    has_tokens = bool(config.get("trainable_token_indices"))
    unsupported = vllm_incompatibilities(config["r"], config["use_dora"], bool(config["modules_to_save"]), has_tokens)
    if unsupported:
        return load, f"# vLLM cannot load an adapter with {unsupported}. Set output.merge, and serve the merged model."
    base = f"{hub_id} --revision {record.pins.model}" if hub_id else "path/to/base"
    options = f"--enable-lora --lora-modules tuned=path/to/adapter --max-lora-rank {vllm_rank(config['r'])}"
    options += " --trust-remote-code" * model["trustRemoteCode"]
    return load, f"vllm serve {base} --tokenizer path/to/adapter {options}"
