import json

from tests.support.jobs import jsonl, merged
from tests.support.vision import as_bytes, chat, picture, save_tiny_vlm


def test_a_job_with_images_in_s3_is_suspended_and_resumes_on_two_pods(team, spec, bucket, tmp_path):
    for number in range(12):
        bucket.put(f"set/photos/{number}.png", as_bytes(picture(number)))
    rows = [chat("<image>Which?", f"Number {number}", images=[f"photos/{number}.png"]) for number in range(12)]
    source = [{"uri": bucket.put("set/rows.jsonl", jsonl([*rows, chat("Hello", "Hi")]))}]
    changes = {
        "model": {"uri": bucket.put_folder("vlm", save_tiny_vlm(tmp_path / "base", "qwen3_vl"))},
        "data": {"train": source, "validation": source, "maxImagePixels": 1024},
        "training": {"epochs": None, "maxSteps": 400, "learningRate": 0.003},
        "maxRetries": 0,
    }

    def edit(**changes):
        team.kubectl("patch", "ftj/photos", "--type=merge", "-p", json.dumps({"spec": changes}))

    team.apply("photos", merged(spec, changes))
    team.status_when("photos", lambda status: status.get("progress", {}).get("step", 0) > 0)
    edit(suspend=True)
    stopped = team.outcome("photos", "Suspended")
    assert 0 < stopped["checkpoints"][-1]["step"] == stopped["progress"]["step"] < 400
    edit(suspend=False, resources={"nodes": 2})
    status = team.outcome("photos")

    logs = "".join(team.kubectl("logs", pod["metadata"]["name"]) for pod in team.pods("photos", "train"))
    assert "Encoded 0 images, and reused the stored features of 12." in logs
    assert "The adapter gives the trainer's scores in stock PEFT" in logs
    run = bucket.download(status["runUri"], tmp_path / "run")
    assert [json.loads(line)["step"] for line in (run / "metrics.jsonl").read_text().splitlines()] == [*range(1, 401)]
    (loss,) = status["evaluation"]
    assert (status["data"]["images"], status["attempts"], loss["after"] < loss["before"] / 2) == (12, 2, True)
    assert json.loads((run / "adapter/preprocessor_config.json").read_text())["size"]["longest_edge"] == 1024
    assert not (run / "prepared").exists()
