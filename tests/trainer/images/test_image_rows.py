"""Rows with images, in each format, become the tokens that the model's own processor makes."""

import base64
import csv
import json
import shutil
import uuid

import numpy as np
import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from lorakeet.api.reasons import JobError, Reason
from lorakeet_trainer.commands import chat as chat_command
from lorakeet_trainer.commands.detect_format import detect_format
from lorakeet_trainer.data import limits
from lorakeet_trainer.data.image_tokens import IMAGE, distinct_images
from lorakeet_trainer.data.images.archive import ImageArchive
from lorakeet_trainer.data.images.collect import collect_images
from lorakeet_trainer.data.prepare import prepare
from lorakeet_trainer.data.sources.fetch import fetch_data
from lorakeet_trainer.preflight import eval_config
from lorakeet_trainer.preflight.images import bounded_processor, process_images
from lorakeet_trainer.preflight.inputs import pin_inputs
from lorakeet_trainer.preflight.new_record import make_record
from tests.support.jobs import jsonl, make_order
from tests.support.pods import checked
from tests.support.vision import (
    FAMILIES,
    ROWS,
    TEMPLATE,
    as_bytes,
    chat,
    data_url,
    image_spec,
    picture,
    save_tiny_vlm,
    stock_inputs,
    stock_processor,
)

A, B = picture(0), picture(1)
A64 = base64.b64encode(as_bytes(A)).decode()
QUESTION, ANSWER = "What is on?", "The fan"
TEXT, REPLY = {"type": "text", "text": QUESTION}, {"role": "assistant", "content": ANSWER}


def record_of(spec, folder):
    (scratch := folder / f"scratch-{uuid.uuid4().hex[:6]}").mkdir()
    order = make_order(spec)
    return make_record(order, pin_inputs(order, scratch), scratch)


@pytest.fixture(scope="module")
def tokenize(tiny_vlm, tmp_path_factory):
    """Runs the data's part of preflight, and inspects the model only once."""
    folder = tmp_path_factory.mktemp("model")
    spec = make_order(image_spec(folder, tiny_vlm)).spec
    info = record_of(image_spec(folder, tiny_vlm), folder)[2]
    bounded = bounded_processor(spec, tiny_vlm, folder / "processor")

    def run(folder, rows, source=None, **changes):
        spec = image_spec(folder, tiny_vlm, rows, **changes)
        spec["data"]["train"][0] |= source or {}
        order, scratch = make_order(spec), folder / uuid.uuid4().hex
        data = collect_images(order, fetch_data(order, scratch / "data"), scratch / "images")
        images = data.images and process_images(data.images, bounded.processor, bounded.token_id)
        prepared = prepare(order.spec, data, info, scratch / "prepared", images)
        images and images.store(scratch / "prepared")
        return prepared

    return run


def contents(prepared):
    """Each sequence's tokens, its labels, and the bytes of its images."""
    tokens = prepared.tokens
    archive = ImageArchive.open(tokens.folder)
    return [
        (np.minimum(ids, IMAGE).tolist(), mask.tolist(), [*map(archive.read, distinct_images(ids))])
        for ids, mask in tokens.sequences(range(len(tokens.row_labels)))
    ]


@pytest.mark.parametrize("family", FAMILIES)
def test_tokens_equal_those_of_the_models_own_processor(tmp_path, family):
    base = save_tiny_vlm(tmp_path / "base", family)
    record, prepared, _ = record_of(image_spec(tmp_path, base), tmp_path)
    processor, config = stock_processor(base), json.loads((base / "config.json").read_text())
    token_id, image_tokens = config.get("image_token_id") or config["image_token_index"], 0
    for row, (ids, mask) in zip(ROWS, prepared.tokens.sequences(range(len(ROWS))), strict=True):
        expected = stock_inputs(processor, tmp_path, row)["input_ids"][0, :-1].tolist()  # Without the last line end.
        assert np.where(ids >= IMAGE, token_id, ids).tolist() == expected
        assert processor.decode(ids[mask > 0]) == "".join(f"{m['content']}<|im_end|>" for m in row["messages"][1::2])
        image_tokens += expected.count(token_id)
    assert (record.data.images, record.data.image_tokens) == (4, image_tokens)


def user(*parts):
    return {"messages": [{"role": "user", "content": list(parts)}, REPLY]}


FORMATS = {
    "OpenAI": user({"type": "image_url", "image_url": {"url": data_url(A), "detail": "low"}}, TEXT),
    "OpenAI, a bare URL": user({"type": "image_url", "image_url": data_url(A)}, TEXT),
    "OpenAI Responses": user(
        {"type": "input_image", "image_url": data_url(A)}, {"type": "input_text", "text": QUESTION}
    ),
    "Anthropic": user({"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": A64}}, TEXT),
    "transformers": user({"type": "image", "url": "a.png"}, TEXT),
    "Qwen": user({"type": "image", "image": "./a.png"}, TEXT),
    "TRL": user({"type": "image", "text": None, "index": 0}, TEXT) | {"images": ["a.png"]},
    "TRL, no placeholder": {"prompt": [{"role": "user", "content": QUESTION}], "completion": [REPLY], "image": "a.png"},
    "in a part and in the column": user({"type": "image", "image": data_url(A)}, TEXT) | {"images": ["a.png"]},
    "a last turn with no answer": chat(f"<image>{QUESTION}", ANSWER, "And <image>?", images=["a.png", "b.png"]),
    "LLaMA-Factory": {"instruction": f"<image>{QUESTION}", "input": "", "output": ANSWER, "images": ["a.png"]},
    "LLaVA": {
        "conversations": [{"from": "human", "value": f"<image>{QUESTION}"}, {"from": "gpt", "value": ANSWER}],
        "image": "a.png",
    },
    "bare base64": {"question": QUESTION, "answer": ANSWER, "Image": A64},
    "Bedrock": user({"image": {"format": "png", "source": {"bytes": A64}}}, {"text": QUESTION}),
    "Vertex AI": {
        "contents": [
            {"role": "user", "parts": [{"inlineData": {"mimeType": "image/png", "data": A64}}, {"text": QUESTION}]},
            {"role": "model", "parts": [{"text": ANSWER}]},
        ]
    },
}


def test_every_row_format_gives_the_same_row(tokenize, tmp_path):
    found = contents(tokenize(tmp_path, [ROWS[0], *FORMATS.values()]))
    assert found[0][2] == [as_bytes(A)]
    assert [name for name, each in zip(FORMATS, found[1:], strict=True) if each != found[0]] == []


def test_tables_and_parquet_give_the_same_rows_as_jsonl(tokenize, tmp_path):
    expected = contents(
        tokenize(tmp_path, [ROWS[0], chat("Hi", "Hello"), chat("<image><image>Which?", "B", images=["a.png", "b.png"])])
    )
    (tmp_path / "pics ü").mkdir()
    shutil.copy(tmp_path / "a.png", tmp_path / "pics ü/a #1.png")
    table = [
        ("Photo File", "q", "a"),
        (" pics ü\\a #1.png", QUESTION, ANSWER),
        ("", "Hi", "Hello"),
        ('["a.png", "b.png"]', "Which?", "B"),
    ]
    with (tmp_path / "rows.csv").open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, delimiter=";").writerows(table)
    book = openpyxl.Workbook()
    [*map(book.active.append, table)]
    book.save(tmp_path / "rows.xlsx")
    files = [[as_bytes(A)], [], [as_bytes(A), as_bytes(B)]]
    texts = {"q": [row[1] for row in table[1:]], "a": [row[2] for row in table[1:]]}
    structs = [[{"bytes": each, "path": "gone.png"} for each in row] for row in files]
    for name, column in (("bytes", files), ("structs", structs)):
        pyarrow.parquet.write_table(pyarrow.table({"Photo File": column} | texts), tmp_path / f"{name}.parquet")
    columns = {"image": "photo file", "prompt": "q", "completion": "a"}
    for name in ("rows.csv", "rows.xlsx", "bytes.parquet", "structs.parquet"):
        assert contents(tokenize(tmp_path, [], {"uri": str(tmp_path / name), "columns": columns})) == expected, name


def test_a_dataset_of_images_and_class_labels_needs_no_prompt(tokenize, tmp_path):
    import datasets

    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=["lamp", ANSWER]))
    datasets.Dataset.from_dict({"image": [{"bytes": as_bytes(A), "path": None}], "label": [1]}, features).to_parquet(
        tmp_path / "a.parquet"
    )
    source = {"uri": str(tmp_path / "a.parquet"), "columns": {"image": "image", "completion": "label"}}
    assert contents(tokenize(tmp_path, [], source)) == contents(
        tokenize(tmp_path, [chat("<image>", ANSWER, images=["a.png"])])
    )


def test_a_row_that_lacks_its_prompt_or_its_image_is_counted_in_a_warning(tokenize, tmp_path):
    rows = [{"answer": "a", "file": "a.png"}, {"question": "b", "answer": "c", "file": ""}]
    assert tokenize(tmp_path, rows, {"columns": {"image": "file"}}).warnings == [
        "Rows that have no prompt column, so their image is the whole prompt: 1.",
        "Rows that have no image under 'file': 1.",
    ]


def test_both_sides_of_a_pair_have_the_image(tokenize, tmp_path):
    rows = [
        {"prompt": QUESTION, "chosen": ANSWER, "rejected": "No", "images": ["a.png"]},
        {"chosen": ROWS[0]["messages"], "rejected": chat(f"<image>{QUESTION}", "No")["messages"], "images": ["a.png"]},
    ]
    found = contents(tokenize(tmp_path, rows, objective={"type": "dpo"}))
    assert (
        found[:2]
        == found[2:]
        == contents(tokenize(tmp_path, [ROWS[0], chat(f"<image>{QUESTION}", "No", images=["a.png"])]))
    )


def with_result(message, column="messages", stored=list):
    return {column: stored([{"role": "user", "content": "Look"}, message, REPLY])}


INLINE = {"inlineData": {"mimeType": "image/png", "data": A64}}
SHOT = {"type": "image_url", "image_url": {"url": data_url(A)}}
TOOL_RESULTS = {
    "OpenAI": with_result({"role": "tool", "content": [SHOT]}),
    "function": with_result({"role": "function", "content": [SHOT]}),
    "ShareGPT": with_result({"from": "observation", "value": [SHOT]}, "conversations"),
    "JSON text": with_result({"role": "ipython", "content": [SHOT]}, "conversations", json.dumps),
    "TRL": with_result({"role": "tool", "content": [{"type": "image", "image": "a.png"}]}),
    "TRL, in the column": with_result({"role": "tool", "content": [{"type": "image"}]}) | {"images": ["a.png"]},
    "MCP": with_result({"role": "tool", "content": [{"type": "image", "data": A64, "mimeType": "image/png"}]}),
    "Bedrock": with_result(
        {"role": "user", "content": [{"toolResult": {"content": [{"image": {"source": {"bytes": A64}}}]}}]}
    ),
    "Vertex AI": with_result({"role": "user", "parts": [{"functionResponse": {"parts": [INLINE]}}]}),
}


def test_a_screenshot_in_a_tool_result_is_an_image_but_a_search_hit_is_text(tokenize, tmp_path):
    hit = with_result({"role": "tool", "content": [{"type": "image", "url": "https://a.test/b.png"}]})
    *found, last = contents(tokenize(tmp_path, [*TOOL_RESULTS.values(), hit]))
    assert (found[0][2], last[2]) == ([as_bytes(A)], [])
    assert [name for name, each in zip(TOOL_RESULTS, found, strict=True) if each != found[0]] == []


def test_a_users_text_never_becomes_an_image_token(tokenize, tmp_path):
    text = "Is <|image_pad|> like <image>?"
    rows = [user({"type": "image", "url": "a.png"}, TEXT | {"text": text}), {"prompt": text, "completion": "No"}]
    assert [ids.count(IMAGE) for ids, *_ in contents(tokenize(tmp_path, rows))] == [9, 0]


BAD_ROWS = {
    "the image 'gone.png' does not exist": chat("a", "b", images=["gone.png"]),
    "the image 'broken.png' is damaged": chat("a", "b", images=["broken.png"]),
    "the image 'large.png' is larger than 32 MiB": chat("a", "b", images=["large.png"]),
    "the image 'thin.png' is rejected by the model's processor": chat("a", "b", images=["thin.png"]),
    "an embedded image is not a PNG": chat("a", "b", images=["data:image/png;base64,AAAA"]),
    "an embedded image is not valid base64": chat("a", "b", images=["data:image/svg+xml,<svg/>"]),
    "the image 'http://a.test/b.png' must be at https://": chat("a", "b", images=["http://a.test/b.png?key=secret"]),
    "marks the place of 2 images, but its image column has 1": chat("<image><image>", "b", images=["a.png"]),
    "marks the place of 1 images, but its image column has 0": chat("<image>", "b"),
    "has an image that is not a path": user({"type": "image"}) | {"images": [7]},
    "Set columns.image: image to read it as one": {"question": "a", "answer": "b", "image": "photos/1?key=secret"},
    "others in its image column": user({"type": "image", "url": "b.png"}) | {"images": ["a.png"]},
    "is not a valid URL": chat("a", "b", images=["https://[127.0.0.1/a.png?key=secret"]),
    "the image 'signed.png' does not exist": chat("a", "b", images=["signed.png?key=secret"]),
    "names an image by its file_id": user({"type": "input_image", "file_id": "file-1"}),
    "has an image in an assistant turn": chat("a", [{"type": "image", "url": "a.png"}]),
    "columns: {image: image, completion: caption}": {"caption": "a", "id": 1, "image": "a.png"},
}


@pytest.mark.parametrize("message", BAD_ROWS)
def test_a_bad_image_names_its_row_and_can_be_skipped(tokenize, tmp_path, message):
    (tmp_path / "broken.png").write_bytes(as_bytes(picture(0, (300, 300)))[:200])
    picture(0, (900, 2)).save(tmp_path / "thin.png")
    with (tmp_path / "large.png").open("wb") as file:
        file.truncate(limits.IMAGE_BYTES + 1)
    rows = [ROWS[0], BAD_ROWS[message]]
    with pytest.raises(JobError) as raised:
        tokenize(tmp_path, rows)
    assert raised.value.reason is Reason.INVALID_DATA
    assert "rows.jsonl line 2: " in raised.value.message
    assert message in raised.value.message
    assert "secret" not in raised.value.message
    counts = tokenize(tmp_path, rows, data={"onInvalidRow": "skip"}).counts
    assert (counts.rows, counts.skipped_rows, counts.images) == (1, 1, 1)


@pytest.mark.parametrize(
    "message", [each for each in BAD_ROWS if each.startswith(("marks the place of 2", "columns:", "the image 'gone"))]
)
def test_the_cause_is_the_same_when_no_row_has_a_usable_image(tokenize, tmp_path, message):
    with pytest.raises(JobError) as raised:
        tokenize(tmp_path, [BAD_ROWS[message]] * 2)
    assert message in raised.value.message


def test_truncation_never_splits_an_image(tokenize, tmp_path):
    whole = contents(tokenize(tmp_path, [ROWS[4]]))[0][0]
    cut = len(whole) - whole[::-1].index(IMAGE) - 2
    ((ids, mask, _),) = contents(tokenize(tmp_path, [ROWS[4]], data={"maxLength": cut, "onTooLong": "truncate"}))
    assert (ids.count(IMAGE), mask[-1]) == (10 + 8, 1)


def test_the_rows_about_an_image_are_held_out_together_in_any_order(tokenize, tmp_path):
    rows = [chat(f"<image>Part {n}?", "a", images=[data_url(picture(seed))]) for seed in range(12) for n in range(3)]
    held_out = []
    for each in (rows, rows[::-1]):
        prepared = tokenize(tmp_path, each, data={"validationFraction": 0.25})
        tokens, archive = prepared.tokens, ImageArchive.open(prepared.tokens.folder)
        assert (len(tokens.validation), prepared.warnings) == (9, [])
        assert tokens.images_of(tokens.validation).isdisjoint(tokens.images_of(tokens.train))
        held_out.append({*map(archive.digest, tokens.images_of(tokens.validation))})
    assert held_out[0] == held_out[1]


def run_id(spec, folder):
    return pin_inputs(make_order(spec), folder / uuid.uuid4().hex).run_ids[1]


def test_the_run_id_has_the_images_bytes_but_not_their_folder(tiny_vlm, tmp_path):
    first, moved = image_spec(tmp_path / "a", tiny_vlm), image_spec(tmp_path / "b", tiny_vlm)
    assert run_id(first, tmp_path) == run_id(moved, tmp_path)
    picture(9).save(tmp_path / "b/unused.png")
    assert run_id(first, tmp_path) == run_id(moved, tmp_path)
    picture(9).save(tmp_path / "b/tall.png")
    assert run_id(first, tmp_path) != run_id(moved, tmp_path)


def test_an_image_column_that_a_mapping_leaves_out_is_not_fetched_and_changes_nothing(tiny_vlm, tmp_path):
    spec = image_spec(tmp_path, tiny_vlm, [{"q": "An image/png?", "a": "b", "image": "https://a.test/b.png"}])
    spec["data"]["train"][0]["columns"] = {"prompt": "q", "completion": "a"}
    inputs = pin_inputs(make_order(spec), tmp_path / "scratch")
    assert inputs.data.images is None
    assert inputs.data.train[0].files[0].digest == inputs.data.train[0].files[0].sha256
    assert "'image', which is not used, since columns.image does not name it" in inputs.data.train[0].warnings[0]


NOT_MARKED = [
    {"prompt": "docker run <image> does?", "completion": "b", "image": "nginx:1.27"},
    {"prompt": "docker run <image> does?", "completion": "b", "images": []},
    {"prompt": "a", "completion": '{"type": "image", "alt": "<image>"}', "image": "nginx:1.27"},
]


def test_a_text_model_keeps_rows_that_only_mention_images(tiny_model, tmp_path):
    rows = [*NOT_MARKED, {"prompt": "a", "completion": "<image>", "image": "a.png", "blocks": [{"type": "image"}]}]
    assert record_of(image_spec(tmp_path, tiny_model, rows), tmp_path)[0].data.rows == len(rows)


def test_a_text_run_that_skips_a_row_with_an_image_has_a_new_id(tiny_model, tmp_path):
    spec = image_spec(tmp_path, tiny_model, [ROWS[3], FORMATS["LLaVA"]], data={"onInvalidRow": "skip"})
    record = record_of(spec, tmp_path)[0]
    assert (record.data.rows, record.run_id != run_id(spec, tmp_path)) == (1, True)


def test_init_reads_a_column_of_container_images_as_text(tmp_path):
    (tmp_path / "rows.jsonl").write_text(jsonl(NOT_MARKED))
    assert not detect_format(tmp_path / "rows.jsonl").images


@pytest.mark.parametrize(
    ("row", "objective"),
    [
        ({"prompt": "a", "completion": "b", "image": "nginx:1.27"}, "sft"),
        ({"prompt": "a", "completion": "b", "images": 3}, "sft"),
        ({"prompt": "a", "chosen": "b", "rejected": "c", "image": "a.png"}, "reward"),
        ({"text": "a", "image": "a.png"}, "pretrain"),
        *((row, "sft") for row in NOT_MARKED),
    ],
)
def test_a_job_on_text_stays_one_whatever_else_is_named_image(tiny_vlm, tmp_path, row, objective):
    spec = image_spec(tmp_path, tiny_vlm, [row], objective={"type": objective})
    assert pin_inputs(make_order(spec), tmp_path / "scratch").data.images is None


def test_for_a_text_model_a_tool_result_stays_json_whatever_its_type(tiny_model, tmp_path):
    result = [{"type": "image_url", "image_url": {"url": "https://a.test/b.png"}}]
    rows = [{"messages": [{"role": "user", "content": "Look"}, {"role": "tool", "content": result}, REPLY]}] * 2
    _, prepared, info = record_of(image_spec(tmp_path, tiny_model, rows), tmp_path)
    assert json.dumps(result) in Tokenizer.from_str(info.tokenizer_json).decode(prepared.tokens.ids.tolist())


def test_slashes_that_pandas_escapes_hide_no_image(tokenize, tmp_path):
    (tmp_path / "pandas.jsonl").write_text(jsonl([FORMATS["Vertex AI"]] * 2).replace("/", "\\/"))
    assert tokenize(tmp_path, [], {"uri": str(tmp_path / "pandas.jsonl")}).counts.images == 1


def test_the_bos_that_a_processor_adds_is_trained_and_its_template_is_exported(tmp_path):
    base = save_tiny_vlm(tmp_path / "base", "qwen3_vl", adds_bos=True)
    (base / "chat_template.json").write_text(json.dumps({"chat_template": (base / "chat_template.jinja").read_text()}))
    (base / "chat_template.jinja").unlink()
    tokens = record_of(image_spec(tmp_path, base), tmp_path)[1].tokens
    ((ids, _),), exported = tokens.sequences([3]), tokens.folder / "tokenizer"
    for folder in (base, exported):
        assert stock_inputs(stock_processor(folder), tmp_path, ROWS[3])["input_ids"][0, :-1].tolist() == ids.tolist()
    assert (
        AutoTokenizer.from_pretrained(exported).apply_chat_template(ROWS[3]["messages"])["input_ids"][:-1]
        == ids.tolist()
    )
    assert ids[0] == 0


def test_a_changed_image_is_named_as_the_cause_of_a_new_run(tiny_vlm, tmp_path):
    order = make_order(image_spec(tmp_path, tiny_vlm))
    checked(order, tmp_path)
    picture(9).save(tmp_path / "a.png")
    assert f"the images of {tmp_path}/rows.jsonl" in str(checked(order, tmp_path)[1].new_run)


@pytest.mark.parametrize("name", ["OpenAI", "TRL", "LLaMA-Factory", "Vertex AI"])
def test_a_text_model_refuses_images(tiny_model, tmp_path, name):
    with pytest.raises(JobError, match="line 1: has an image, and the model takes only text"):
        record_of(image_spec(tmp_path, tiny_model, [FORMATS[name]] * 2), tmp_path)


TEXT_ROWS = [chat("a", "b")]


@pytest.mark.parametrize(
    ("rows", "changes", "message"),
    [
        (TEXT_ROWS, {"data": {"maxImagePixels": 4096}}, "data.maxImagePixels needs a vision-language model, and rows"),
        (
            [*TEXT_ROWS, chat("a", "b", images=["gone.png"])],
            {"data": {"onInvalidRow": "skip"}},
            "No usable row has an image",
        ),
        (TEXT_ROWS, {"method": {"trainVisionTower": True}}, "method.trainVisionTower needs"),
        (
            ROWS,
            {"method": {"trainVisionTower": True, "lora": {"targetModules": ["q_proj"]}}},
            "names none of the tower",
        ),
        (ROWS, {"model": {"chatTemplate": {"inline": TEMPLATE}}}, "has 1 images, and the chat template prints 0"),
        (
            [{"prompt": "<image>", "chosen": "b", "rejected": "c", "image": "a.png"}],
            {"objective": {"type": "reward"}},
            "reward cannot",
        ),
    ],
)
def test_a_setting_that_cannot_apply_is_refused(tiny_vlm, tmp_path, rows, changes, message):
    with pytest.raises(JobError, match=message):
        record_of(image_spec(tmp_path, tiny_vlm, rows, **changes), tmp_path)


def test_an_empty_image_column_is_refused(tiny_vlm, tmp_path):
    spec = image_spec(tmp_path, tiny_vlm, TEXT_ROWS)
    spec["data"]["train"][0]["columns"] = {"image": "images"}
    with pytest.raises(JobError, match="No usable row has an image"):
        record_of(spec, tmp_path)


def test_a_misspelt_image_column_is_refused(tokenize, tmp_path):
    with pytest.raises(JobError, match=r"has no column 'photo', which columns.image names. Its columns are 'messages'"):
        tokenize(tmp_path, ROWS, {"columns": {"image": "photo"}})


def test_test_rows_cannot_bring_images_to_a_text_run(tiny_vlm, tmp_path):
    (tmp_path / "test.jsonl").write_text(jsonl(ROWS))
    with pytest.raises(JobError, match=r"data.test has images, but the training and validation rows have none"):
        run_id(image_spec(tmp_path, tiny_vlm, TEXT_ROWS, data={"test": [{"uri": f"{tmp_path}/test.jsonl"}]}), tmp_path)


def test_a_template_that_reads_only_parts_gets_every_message_as_parts(tokenize, tmp_path):
    parts_only = TEMPLATE.replace("{% if m.content is string %}{{ m.content }}{% else %}", "{% if true %}")
    base = save_tiny_vlm(tmp_path / "base", "qwen3_vl", parts_only)
    assert contents(record_of(image_spec(tmp_path, base), tmp_path)[1]) == contents(tokenize(tmp_path, ROWS))
    processor, turns = stock_processor(base), ROWS[3]["messages"]
    rendered = processor.apply_chat_template(chat_command._for_processor(turns, processor))
    assert rendered == "".join(f"<|im_start|>{each['role']}\n{each['content']}<|im_end|>\n" for each in turns)


@pytest.mark.parametrize(
    ("family", "settings", "pixels", "tokens"),
    [
        ("idefics3", {"size": {"longest_edge": 48}}, 1279, 4),  # Four tiles and the whole image do not fit.
        ("idefics3", {"size": {"longest_edge": 48}}, 1280, 20),
        ("idefics3", {}, 10**6, 20),
        ("qwen3_5", {}, 1024, 16),
        ("qwen3_5", {"max_pixels": 4096, "min_pixels": 2048}, 1024, 16),
        ("gemma4", {"max_soft_tokens": 280}, 140 * 36, 121),
        ("gemma3", {}, 1024, 9),
    ],
)
def test_max_image_pixels_is_in_the_exported_processor(tmp_path, family, settings, pixels, tokens):
    base = save_tiny_vlm(tmp_path / "base", family, **settings)
    picture(0, (200, 200)).save(tmp_path / "large.png")
    rows = [chat("<image>", "a", images=["large.png"])]
    record, prepared, _ = record_of(image_spec(tmp_path, base, rows, data={"maxImagePixels": pixels}), tmp_path)
    exported = stock_inputs(stock_processor(prepared.tokens.folder / "tokenizer"), tmp_path, rows[0])["input_ids"]
    assert (record.data.image_tokens, record.data.tokens) == (tokens, exported.shape[1] - 1)


def test_a_limit_below_what_the_processor_can_do_is_refused(tmp_path):
    base = save_tiny_vlm(tmp_path / "base", "gemma4")
    with pytest.raises(JobError, match=r"data.maxImagePixels is 2000, but the processor of .* cannot go below 2520"):
        record_of(image_spec(tmp_path, base, data={"maxImagePixels": 2000}), tmp_path)


@pytest.mark.parametrize(("rows", "warned"), [(ROWS, 1), ([ROWS[3], ROWS[6]], 0)], ids=["images", "text"])
def test_preflight_warns_that_a_judge_cannot_see_the_images(tmp_path, tiny_vlm, monkeypatch, rows, warned):
    monkeypatch.setattr(eval_config, "PROBE_ROWS", 0)  # The judge is not called.
    judge = {
        "name": "faithful",
        "type": "judge",
        "model": "m",
        "prompt": "Is it right?",
        "endpoint": "http://127.0.0.1:1",
    }
    changes = {"evaluation": {"graders": [judge]}, "data": {"validationFraction": 0.4}}
    record = record_of(image_spec(tmp_path, tiny_vlm, rows, **changes), tmp_path)[0]
    assert ["faithful" in each and "cannot see" in each for each in record.eval_warnings] == [True] * warned
