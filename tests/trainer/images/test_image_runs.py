"""Whole runs with images: exports, a stop and a resume, the report, and the commands that use a result."""

import io
import json
import re
import signal
from base64 import b64decode

import numpy as np
import pytest
import torch
from peft import PeftModel
from PIL import Image
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from lorakeet.api.reasons import JobError, Reason
from lorakeet.local.data_format import detect_format
from lorakeet.local.eval_spec import EvalOptions, eval_spec
from lorakeet.local.results import open_result
from lorakeet.retention.inventory import read_inventory
from lorakeet.storage.filesystem import FilesystemStore
from lorakeet_trainer.commands import chat as chat_command
from lorakeet_trainer.commands.predict import parse_arguments, predict
from lorakeet_trainer.export.__main__ import merge_and_verify
from lorakeet_trainer.export.verify import verify_export
from tests.support.jobs import jsonl, make_order, merged
from tests.support.pods import Pod, checked, run_folder
from tests.support.vision import (
    ROWS,
    chat,
    image_spec,
    save_tiny_vlm,
    stock_completion,
    stock_logprobs,
    stock_model,
    stock_processor,
)
from tests.support.whole_job import staged, train_all

pytestmark = pytest.mark.long

MERGE, TOWER = {"output": {"merge": True}}, {"trainVisionTower": True}
PAIRS = [{"prompt": "Which?", "chosen": "One", "rejected": "Two", "image": name} for name in ("a.png", "wide.png")]
LABELLED = [
    {"prompt": "Which?", "completion": "One", "label": name == "a.png", "image": name} for name in ("a.png", "b.png")
]
EXPORTS = {
    "qwen3_5": ("qwen3_5", ROWS, MERGE | {"data": {"trainOnPrompts": True}}),
    "tower": ("gemma4", ROWS, MERGE | {"method": TOWER}),
    "nf4": ("idefics3", ROWS, MERGE | {"model": {"quantization": "nf4"}, "method": TOWER}),
    "full": ("qwen3_vl", ROWS, {"method": {"type": "full", "lora": None} | TOWER, "training": {"learningRate": 1e-3}}),
    "orpo": ("gemma3", PAIRS, {"objective": {"type": "orpo"}}),
    "simpo": ("gemma3", PAIRS, {"objective": {"type": "simpo"}}),
    "kto": ("gemma3", LABELLED, {"objective": {"type": "kto"}}),
}


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    configs = {}
    for name, (family, rows, changes) in EXPORTS.items():
        folder = tmp_path_factory.mktemp(name)
        order, _ = checked(
            make_order(image_spec(folder, save_tiny_vlm(folder / "base", family), rows, **changes)), folder
        )
        configs[name] = staged(order, folder).worker_config
    return {name: export for name, (_, export) in train_all(configs).items()}


@pytest.mark.parametrize("name", EXPORTS)
def test_the_export_reproduces_the_trainer_on_a_row_with_an_image(exports, name):
    job = exports[name]
    before, after = (each.reference[-1] for each in (job.eval_results.before, job.eval_results.after))
    assert after.ids == job.images.sample
    assert np.abs(np.subtract(before.scores, after.scores)).mean() > 0.005
    merge_and_verify(job)


def test_an_export_that_is_wrong_only_in_its_tower_or_its_processor_is_refused(exports):
    job = exports["tower"]
    file, settings = job.checkpoint / "adapter_model.safetensors", job.tokens / "tokenizer/preprocessor_config.json"
    original, weights = {path: path.read_bytes() for path in (file, settings)}, load_file(file)
    weights = {name: each * ("vision" not in name) for name, each in weights.items()}
    changes = [
        lambda: save_file(weights, file),
        lambda: settings.write_text(
            json.dumps(json.loads(original[settings]) | {"do_normalize": True, "image_mean": [0.5] * 3})
        ),
    ]
    for change in changes:
        change()
        with pytest.raises(JobError, match="away from the trainer") as raised:
            verify_export(job, full_model=False)
        assert raised.value.reason is Reason.EXPORT_MISMATCH
        for path, content in original.items():
            path.write_bytes(content)


def test_an_adapter_trained_on_images_also_loads_in_the_text_only_class(exports):
    job, ids = exports["qwen3_5"], torch.arange(5, 17)[None]
    text_only = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(job.model), job.checkpoint)
    with torch.no_grad():
        expected, untuned = (stock_model(job.model, each)(input_ids=ids).logits for each in (job.checkpoint, None))
        assert torch.allclose(text_only(input_ids=ids).logits, expected, atol=1e-4)
    assert not torch.allclose(untuned, expected, atol=1e-2)


COLOURS = {"red": "The fan", "blue": "The light", "green": "The door"}
ASKED = [chat("<image>What is on?", answer, images=[f"<b>{colour}.png"]) for colour, answer in COLOURS.items()]


@pytest.fixture(scope="module")
def run(tmp_path_factory, tiny_vlm):
    """A run that learns answers from colours alone. It is stopped on one rank, and resumed on two."""
    folder = tmp_path_factory.mktemp("run")
    for colour in COLOURS:
        Image.new("RGB", (90, 60), colour).save(folder / f"<b>{colour}.png")
    (folder / "asked.jsonl").write_text(jsonl(ASKED))
    data = {"validationFraction": None, "validation": [{"uri": f"{folder}/asked.jsonl"}], "maxImagePixels": 1024}
    changes = {"training": {"epochs": 150, "learningRate": 0.005}, "evaluation": {"metrics": ["exactMatch"]}}
    spec = image_spec(folder, tiny_vlm, [*ASKED, ROWS[3]], data=data, **changes)
    order, _ = checked(make_order(spec), folder)
    first = Pod(order, folder).reach(2)
    first.until(lambda: any(run_folder(order).glob("prepared/features/*.npz")))
    first.process.send_signal(signal.SIGTERM)
    stopped = first.finish(143)
    (listed,) = read_inventory(FilesystemStore("", folder / "out/default")).folders
    order, _ = checked(make_order(merged(spec, {"resources": {"processesPerNode": 2}})), folder)
    second = Pod(order, folder)
    second.finish()
    logs = [each.log.read_text() for each in (first, second)]
    return {"folder": folder, "run": run_folder(order), "logs": logs, "stopped": stopped, "listed": listed}


def test_a_resumed_run_encodes_no_image_again(run):
    assert 2 <= run["stopped"].progress.step < 150
    assert "Encoded 3 images, and reused the stored features of 0." in run["logs"][0]
    assert "Encoded 0 images, and reused the stored features of 3." in run["logs"][1]
    assert not (run["run"] / "prepared").exists() or not any(
        each.is_file() for each in (run["run"] / "prepared").rglob("*")
    )


def test_retention_knows_every_file_of_a_run_with_images(run):
    assert any("features" in each.name for each in run["listed"].entries)
    assert run["listed"].own == run["listed"].entries


def test_the_adapter_and_its_processor_give_the_runs_loss_and_answers_in_stock_peft(run, tiny_vlm):
    adapter, scores = (
        run["run"] / "adapter",
        json.loads((run["run"] / "run.json").read_text())["measurements"]["after"]["scores"],
    )
    model, processor = stock_model(tiny_vlm, adapter), stock_processor(adapter)
    with torch.no_grad():
        loss = -torch.cat([stock_logprobs(model, processor, run["folder"], row) for row in ASKED]).mean()
    assert scores == {"loss": pytest.approx(loss.item(), rel=1e-3), "exactMatch": 1}
    answers = [processor.decode(stock_completion(model, processor, run["folder"], row, 9)[:-1]) for row in ASKED]
    assert answers == list(COLOURS.values())
    assert 'processor = AutoProcessor.from_pretrained("path/to/adapter")' in (adapter / "README.md").read_text()


def test_the_report_and_the_predictions_show_each_rows_own_image(run):
    names = [f"{run['folder']}/<b>{colour}.png" for colour in COLOURS]
    predictions = [json.loads(line) for line in (run["run"] / "predictions.jsonl").read_text().splitlines()]
    assert [each["images"] for each in predictions] == [[name] for name in names]
    assert "[12 image tokens]" in predictions[0]["prompt"]
    page = (run["run"] / "report.html").read_text()
    assert "img-src data:" in page
    assert ("<b>red" in page, page.count("What is on?")) == (False, 1)
    shown = re.findall(r'<img src="data:image/webp;base64,([^"]+)".*?<span>(The \w+)</span>', page, re.DOTALL)
    brightest = {
        answer: int(np.argmax(Image.open(io.BytesIO(b64decode(url))).getpixel((9, 9)))) for url, answer in shown
    }
    assert brightest == {"The fan": 0, "The door": 1, "The light": 2}


def test_predict_answers_rows_with_and_without_images(run):
    (file := run["folder"] / "new.csv").write_text(
        'question,image\nWhat is on?,<b>blue.png\n"Turn on the fan in the kitchen, please",\nWhat is on?,<b>red.png\n'
    )
    predict(parse_arguments([str(run["run"]), str(file)]), output := io.BytesIO())
    assert [json.loads(line)["answer"] for line in output.getvalue().splitlines()] == ["The light", "Done", "The fan"]
    file.write_text('question\n"Turn on the fan in the kitchen, please"\n')
    predict(parse_arguments([str(run["run"]), str(file)]), output := io.BytesIO())
    assert json.loads(output.getvalue())["answer"] == "Done"
    file.write_text("question,image\nWhat is on?,gone.png\n")
    with pytest.raises(JobError, match=r"new\.csv line 2: the image 'gone\.png' does not exist"):
        predict(parse_arguments([str(run["run"]), str(file)]), io.BytesIO())


def test_chat_takes_an_image(run, capsys):
    for colour in ("green", "red"):
        chat_command.main(
            [str(run["run"]), f"--image={run['folder']}/<b>{colour}.png", "--message=What is on?", "--max-tokens=9"]
        )
        assert f"tuned: {COLOURS[colour]}\n" in capsys.readouterr().out


def test_eval_keeps_the_runs_resolution_and_passes_preflight(run):
    spec = eval_spec(open_result(run["run"]), run["folder"] / "asked.jsonl", EvalOptions(), print)
    order = make_order(
        spec.as_written() | {"output": {"uri": str(run["folder"] / "eval")}, "resources": {"gpusPerNode": 0}}
    )
    assert (spec.data.max_image_pixels, checked(order, run["folder"])[1].data.images) == (1024, 3)


@pytest.mark.parametrize("column", ["image", "file"])
def test_init_recognizes_images_and_their_classes(tmp_path, column):
    (tmp_path / "rows.csv").write_text(
        f"{column},kind\n" + "".join(f"{n}.png,{'cat' if n % 2 else 'dog'}\n" for n in range(20))
    )
    found = detect_format(tmp_path / "rows.csv")
    assert (found.images, found.columns, found.classes.rows) == (True, {"image": column, "completion": "kind"}, 20)
