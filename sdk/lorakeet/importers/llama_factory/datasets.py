"""LLaMA-Factory's `dataset` and `eval_dataset`, which name entries of a dataset_info.json."""

import difflib
import os
from pathlib import Path

from lorakeet.api.base import Json
from lorakeet.api.objectives import OBJECTIVES
from lorakeet.api.uris import join_uri
from lorakeet.importers.config_file import as_section, read_config
from lorakeet.importers.locations import as_uri, exists, local_path, placeholder_source, split_fields
from lorakeet.importers.message_names import FIELDS, RECOGNIZED, ROLES, other_name
from lorakeet.importers.section import Section

_ALPACA = {"prompt": "prompt", "query": "input", "response": "completion", "history": "history"}
_SHARED = {"system": "system", "tools": "tools", "chosen": "chosen", "rejected": "rejected", "kto_tag": "label"}
_TAGS = {
    "role_tag": FIELDS["role"],
    "content_tag": FIELDS["content"],
    "system_tag": ROLES["system"],
    "user_tag": ROLES["user"],
    "assistant_tag": ROLES["assistant"],
    "observation_tag": ROLES["tool"],
    "function_tag": ["function_call"],
}
_WITH_IMAGES = [name for name, info in OBJECTIVES.items() if info.takes_images]
_ON_PAIRS = [name for name, info in OBJECTIVES.items() if info.row_type == "pair"]


def carry_datasets(config: Section) -> None:
    if not (train := config.names("dataset", ",")):
        raise config.error("dataset", "is missing; add it")
    validation = config.names("eval_dataset", ",")
    file, entries = _read_dataset_info(config, [*train, *validation])
    limit = config.count("max_samples")
    for key, role, names in (("dataset", "train", train), ("eval_dataset", "validation", validation)):
        sources = []
        for name in names:
            if not isinstance(entries.get(name), dict):
                close = difflib.get_close_matches(name, entries, 1)
                remedy = f"perhaps you meant {close[0]}" if close and close != [name] else "add it"
                raise config.error(key, f"names {name}, which {file} does not describe; {remedy}")
            entry = as_section(config.draft, file, entries[name], ("dataset_info", name))
            sources.append(_source(entry, role, limit))
            entry.finish()
        if sources:
            config.set(key, f"data.{role}", sources)
    config.carried("dataset_dir max_samples")
    if any("image" in each.get("columns", {}) for each in config.draft.get("data.train")):
        _carry_image_settings(config)
    if train[1:]:
        config.only("mix_strategy", ["concat"], "interleaving datasets; see a source's repeat and maxRows")
    config.needless("mix_strategy interleave_probs", "datasets are concatenated")


def _carry_image_settings(config: Section) -> None:
    if pixels := config.count("image_max_pixels"):
        config.set("image_max_pixels", "data.maxImagePixels", pixels, "limits the processor, and not the file")
    config.approximated("image_min_pixels", "the processor's own minimum applies")
    config.approximated("media_dir", "an image's path is relative to its data file")
    config.only("image_do_pan_and_scan", [False], "cropping images")
    trained = [key for key in ("freeze_vision_tower", "freeze_multi_modal_projector") if config.get(key, bool) is False]
    for key in trained if config.get("finetuning_type", str) != "freeze" else []:
        config.set(key, "method.trainVisionTower", True, "trains both the vision tower and its projector")


def _read_dataset_info(config: Section, names: list[str]) -> tuple[Path, Json]:
    options, folder = config.draft.options, config.get("dataset_dir", str) or "data"
    if options.dataset_info:
        return options.dataset_info, read_config(options.dataset_info)
    if folder == "ONLINE":
        return config.file, {name: {"hf_hub_url": name} for name in names}
    if folder.startswith("REMOTE:"):
        raise config.error("dataset_dir", "is on the Hub; download its dataset_info.json, and pass --dataset-info")
    if not exists(file := options.workdir / folder / "dataset_info.json"):
        remedy = "Pass the folder that you ran LLaMA-Factory in as --workdir, or the file as --dataset-info"
        raise config.error("dataset", f"is described in {file}, which was not found. {remedy}")
    return file, read_config(file)


def _source(entry: Section, role: str, limit: int | None) -> Json:
    uri = _uri(entry)
    source: Json = {"uri": uri}
    if uri.startswith("hf://") and (subset := entry.get("subset", str)):
        source["subset"] = subset
        entry.carried("subset")
    else:
        entry.needless("subset", "the dataset's files are named")
    source |= split_fields(entry, uri, "train", role)
    entry.approximated("num_samples", "takes the first rows, and not a random sample; see repeat for more rows")
    if limits := [each for each in (source.get("maxRows"), entry.count("num_samples"), limit) if each]:
        source["maxRows"] = min(limits)
    _check_tags(entry.child("tags"))
    return source | ({"columns": columns} if (columns := _columns(entry)) else {})


def _uri(entry: Section) -> str:
    draft, other_hubs = entry.draft, "ms_hub_url om_hub_url script_url"
    if repository := entry.get("hf_hub_url", str):
        entry.carried("hf_hub_url")
        entry.needless(f"{other_hubs} cloud_file_name file_name", "the dataset is read from the Hugging Face Hub")
        entry.approximated("folder", "every data file in the folder is read, whatever its split")
        uri = f"hf://{repository}" if "/" in repository else as_uri(draft, repository)
        return join_uri(uri, folder) if (folder := entry.get("folder", str)) else uri
    entry.needless("folder", "the dataset's files are named")
    if any(key in entry for key in other_hubs.split()):
        entry.unsupported(other_hubs, "a dataset from ModelScope, Modelers or a script; download its files")
        entry.needless("cloud_file_name file_name", "LLaMA-Factory does not read it")
        return str(placeholder_source(draft)["uri"])
    entry.carried("cloud_file_name file_name")
    if remote := entry.get("cloud_file_name", str):
        return as_uri(draft, remote)
    path = entry.file.parent / entry.require("file_name", str)
    return local_path(draft, str(path) if path.is_absolute() else os.path.relpath(path, draft.options.workdir))


def _columns(entry: Section) -> dict[str, str]:
    objective, given = entry.draft.objective, entry.child("columns")
    formatting = entry.get("formatting", str) or "alpaca"
    if formatting not in ("alpaca", "sharegpt", "openai"):
        raise entry.error("formatting", "must be alpaca, sharegpt or openai")
    if bool(entry.get("ranking", bool)) != (objective in _ON_PAIRS):
        raise entry.error("ranking", "must be true for the stages rm and dpo, and only for those; use another dataset")
    entry.carried("formatting ranking")
    given.unsupported("videos audios", "video and audio")

    roles = (_ALPACA if formatting == "alpaca" else {"messages": "messages"}) | _SHARED
    if objective == "pretrain":
        roles = {"prompt": "text"}
        given.unsupported("query messages history", "pretraining on more than one column of text")
    elif objective in _ON_PAIRS:
        roles.pop("response", None)
    if objective in _WITH_IMAGES:
        roles["images"] = "image"
    else:
        given.unsupported("images", "images in this stage")
    if objective != "kto":
        roles.pop("kto_tag", None)
        given.unsupported("kto_tag", "rows with a KTO label in another stage")
    columns = {role: name for key, role in roles.items() if (name := given.get(key, str))}
    given.carried(" ".join(roles))
    given.needless(" ".join({*_ALPACA, *_SHARED, "messages"} - roles.keys()), "this format and stage do not use it")
    if objective == "pretrain":
        return columns or {"text": "instruction"}
    if "input" in columns or (formatting == "alpaca" and not columns):
        entry.draft.assumptions.append("An Alpaca row's input follows its instruction after a blank line.")
    return columns


def _check_tags(tags: Section) -> None:
    for key, known in _TAGS.items():
        if (tags.get(key, str) or known[0]).lower() in known:
            tags.needless(key, RECOGNIZED)
        else:
            tags.unsupported(key, other_name(known))
