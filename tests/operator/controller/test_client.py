"""The CLI and the Python client, against a real API server, operator and S3 server."""

import base64
import gzip
import hashlib
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import botocore.endpoint
import pytest
import yaml
from click.testing import CliRunner

from lorakeet.api.status import Progress
from lorakeet.cli.main import main
from lorakeet.client import ApiError, Client, JobError, Reason
from tests.support.jobs import manifest, merged
from tests.support.services import program
from tests.support.tenant import CHECKED, RUN_ID, SPEC, TRAINED, failure


@pytest.fixture
def client(tenant, monkeypatch, tmp_path):
    monkeypatch.setenv("KUBECONFIG", str(tenant.plane.kubeconfig))
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    monkeypatch.chdir(tmp_path)
    return Client(tenant.namespace)


@pytest.fixture
def cli(client):
    def run(*words, expect=0):
        done = CliRunner().invoke(main, ["-n", client.namespace, *words], catch_exceptions=False)
        assert done.exit_code == expect, done.output
        return done

    return run


@pytest.fixture
def in_s3(tenant, s3_server, bucket):
    """Spec overrides for S3. The keys are only in the job's Secret."""
    tenant.plane.create("Secret", tenant.namespace, "s3", stringData=s3_server.keys)
    return {"output": {"uri": bucket.uri}, "credentialsSecret": "s3"}


def write_manifest(uri, **changes):
    Path("job.yaml").write_text(yaml.safe_dump(manifest(merged(SPEC, {"data": {"train": [{"uri": uri}]}} | changes))))


def test_a_job_is_created_followed_steered_and_its_failure_raised(tenant, client, cli):
    client.create("tune", merged(SPEC, {"runKey": "x"}), labels={"team": "a"})
    assert client.create("tune", SPEC).spec.as_written() == tenant.job()["spec"] == SPEC
    with pytest.raises(TimeoutError):
        client.wait("tune", timeout=0)
    assert "still" in cli("wait", "ftj/tune", "--timeout=0.1s", expect=1).stderr
    cli("suspend", "tune")
    tenant.status_when(phase="Suspended")
    cli("resume", "tune")
    tenant.pass_preflight(failure(Reason.INVALID_DATA, "line 7: [bold]\x1b[2J"))
    with pytest.raises(JobError, match="line 7") as caught:
        client.wait("tune")
    assert caught.value.reason is Reason.INVALID_DATA
    assert "InvalidData: line 7: [bold]\\x1b[2J" in cli("wait", "tune", expect=2).stderr

    cli("retry", "tune")
    with ThreadPoolExecutor(1) as pool:
        seen = pool.submit(lambda: list(client.watch("tune", timeout=60)))  # The old failure does not end it.
        (pod,) = tenant.train()
        tenant.end(pod, TRAINED.replace(progress=Progress(step=20, total_steps=20, loss=0.5)))
        assert seen.result()[-1].result == client.wait("tune")
    assert cli("list").stdout.splitlines()[1].split()[:5] == ["tune", "Succeeded", "20/20", "0.5", "Succeeded"]
    assert "loss: 2.0000 before, 1.0000 after" in cli("status", "tune").stdout
    assert json.loads(cli("list", "-o", "json").stdout)["items"] == [
        json.loads(cli("wait", "tune", "-o", "json").stdout)
    ]


def test_user_errors_get_a_message_and_exit_code_2(tenant, client, cli):
    with pytest.raises(ApiError, match="no FineTuneJob absent"):
        client.get("absent")
    assert tenant.namespace in cli("status", "absent", expect=2).stderr
    assert "No cluster is set up" in cli("list", "--context=absent", expect=1).stderr
    Path("config").write_text(tenant.plane.kubeconfig.read_text().replace("current-context: test", ""))
    assert "no jobs" in cli("list", "--kubeconfig=config", "--context=test").stderr
    write_manifest("absent.csv")
    assert "absent.csv does not exist" in cli("submit", "job.yaml", expect=2).stderr
    write_manifest("s3://b/a", model={"trustRemoteCode": True})
    assert "allowRemoteCode" in cli("submit", "job.yaml", expect=2).stderr


def test_submit_uploads_beside_the_output_and_the_same_files_change_nothing(tenant, cli, in_s3, bucket):
    Path("rows/deep").mkdir(parents=True)
    for name in ("a b.csv", "deep/c.csv", "notes.md", ".env"):
        Path("rows", name).write_text(name)
    write_manifest("rows/**/*.csv", **in_s3)
    first = json.loads(cli("submit", "job.yaml", "-d", "-o", "json").stdout)
    folder, _, pattern = first["spec"]["data"]["train"][0]["uri"].partition("/**")
    assert folder.startswith(f"{bucket.uri}/{tenant.namespace}/tune/uploads/")
    assert (pattern, bucket.names(folder)) == ("/*.csv", ["a b.csv", "deep/c.csv"])
    assert "Uploading" not in cli("submit", "job.yaml", "-d").stderr
    assert tenant.job()["metadata"]["generation"] == 1
    Path("rows/a b.csv").write_text("changed")
    cli("submit", "job.yaml", "-d")
    assert tenant.job()["metadata"]["generation"] == 2


def test_submit_uploads_the_images_that_rows_name_and_no_other_file(tenant, cli, in_s3, bucket):
    for name in ("photos/a.png", "photos/unused.png", "rows/b.jpg", "rows/keys.txt"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(name)
    Path("rows/a.csv").write_text("image,prompt,answer\n../photos/a.png,a,b\nb.jpg,a,b\nkeys.txt,a,b\ngone.png,a,b\n")
    write_manifest("rows/a.csv", **in_s3)
    uri = json.loads(cli("submit", "job.yaml", "-d", "-o", "json").stdout)["spec"]["data"]["train"][0]["uri"]
    assert bucket.names(uri.removesuffix("/rows/a.csv")) == ["photos/a.png", "rows/a.csv", "rows/b.jpg"]
    Path("photos/a.png").write_text("changed")
    cli("submit", "job.yaml", "-d")
    assert tenant.job()["metadata"]["generation"] == 2


def test_with_no_bucket_a_file_goes_to_a_config_map_that_the_job_owns(tenant, cli):
    rows = b"prompt,completion\n" + b"a,b\n" * 500_000
    Path("größe.csv").write_bytes(rows)
    write_manifest("größe.csv", output={"uri": "pvc://work"})
    cli("submit", "job.yaml", "-d")
    name, key = tenant.job()["spec"]["data"]["train"][0]["uri"].removeprefix("configmap://").split("/")
    stored = tenant.plane.call("GET", "ConfigMap", tenant.namespace, name)
    assert (key, gzip.decompress(base64.b64decode(stored["binaryData"][key]))) == ("file.csv.gz", rows)
    assert stored["metadata"]["ownerReferences"][0]["uid"] == tenant.job()["metadata"]["uid"]
    Path("größe.csv").write_bytes(os.urandom(1 << 21))
    assert "--upload-to" in cli("submit", "job.yaml", expect=2).stderr


def test_a_download_is_complete_and_verified_or_absent(tenant, cli, in_s3, bucket):
    run, weights = f"{tenant.namespace}/tune/{RUN_ID}", b"weights"
    files = {"w.safetensors": {"size": len(weights), "sha256": hashlib.sha256(weights).hexdigest()}}
    bucket.put(f"{run}/run.json", json.dumps({"adapterFiles": files, "result": {"digest": TRAINED.result.digest}}))
    bucket.put(f"{run}/{TRAINED.checkpoints[0].uri}/commit.json", json.dumps({"files": files}))
    bucket.put(f"{run}/{TRAINED.checkpoints[0].uri}/w.safetensors", b"weighty")
    bucket.put(f"{run}/adapter/w.safetensors", weights)
    tenant.apply(**in_s3)
    assert "has no result" in cli("download", "tune", expect=2).stderr
    tenant.pass_preflight(CHECKED.replace(pins=CHECKED.pins.replace(output=bucket.uri)))
    tenant.end(tenant.pods("train")[0], TRAINED)
    tenant.status_when(phase="Succeeded")

    assert "does not match its digest" in cli("download", "tune", "--step=20", expect=2).stderr
    assert "It has: 20" in cli("download", "tune", "--step=3", expect=2).stderr
    assert list(Path().iterdir()) == []
    for _ in range(2):
        cli("download", "tune")
        assert Path("tune/w.safetensors").read_bytes() == weights
    Path("tune/w.safetensors").write_text("mine")
    assert "holds something else" in cli("download", "tune", expect=2).stderr
    bucket.put(f"{run}/run.json", json.dumps({"adapterFiles": {"../w.safetensors": files["w.safetensors"]}}))
    assert "damaged" in cli("download", "tune", "other", expect=2).stderr


def test_kubectl_finds_the_plugin_and_completes_its_commands_and_jobs(tenant, client):
    tenant.apply("intents", suspend=True)
    path = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}

    def kubectl(*words):
        return subprocess.run(
            [program("kubectl"), *words], env=os.environ | path, capture_output=True, text=True
        ).stdout.split()

    assert "intents" in kubectl("lorakeet", "list", "-n", tenant.namespace)
    assert kubectl("__complete", "lorakeet", "su")[:2] == ["submit", "suspend"]
    assert kubectl("__complete", "lorakeet", "status", "-n", tenant.namespace, "in")[0] == "intents"


def test_a_model_of_another_dtype_is_downloaded_from_its_own_folder(tenant, cli, in_s3, bucket):
    run, result = (
        f"{tenant.namespace}/tune/{RUN_ID}",
        TRAINED.result.replace(adapter_uri=None, model_uri="model-float32"),
    )
    files = {"w.safetensors": {"size": 7, "sha256": hashlib.sha256(b"weights").hexdigest()}}
    bucket.put(f"{run}/run.json", json.dumps({"modelFiles": files, "result": result.to_json()}))
    bucket.put(f"{run}/model-float32/w.safetensors", b"weights")
    tenant.apply(**in_s3)
    tenant.pass_preflight(CHECKED.replace(pins=CHECKED.pins.replace(output=bucket.uri)))
    tenant.end(tenant.pods("train")[0], TRAINED.replace(result=result))
    tenant.status_when(phase="Succeeded")
    cli("download", "tune")
    assert Path("tune/w.safetensors").read_bytes() == b"weights"


def test_data_goes_to_the_secrets_endpoint_whatever_keys_the_shell_has(tenant, cli, in_s3, bucket, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "for-another-server")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "for-another-server")
    monkeypatch.setattr("botocore.endpoint.Endpoint._send", only_loopback(botocore.endpoint.Endpoint._send))
    Path("a.csv").write_text("prompt,completion\n")
    Path("job.yaml").write_text(yaml.safe_dump(manifest(merged(SPEC, in_s3 | {"data": {"train": [{"uri": "a.csv"}]}}))))
    cli("submit", "job.yaml", "-d")
    assert [name.rpartition("/")[2] for name in bucket.names(bucket.uri)] == [".last-upload", "a.csv"]
    tenant.plane.call("DELETE", "Secret", tenant.namespace, in_s3["credentialsSecret"])
    for options in ([], ["--upload-to", bucket.uri]):
        assert "nothing was uploaded" in cli("submit", "job.yaml", "-d", *options, expect=2).output


def only_loopback(send):
    def checked(self, request):
        assert request.url.startswith("http://127.0.0.1:")
        return send(self, request)

    return checked


def test_a_manifests_namespace_applies_only_to_its_own_jobs(tenant, client):
    body = manifest(SPEC) | {"metadata": {"name": "tune", "namespace": tenant.namespace}}
    Path("job.yaml").write_text(yaml.safe_dump(body))
    plain = Client()
    plain.submit("job.yaml")
    assert (plain.namespace, plain.get("tune").metadata.namespace) == ("default", tenant.namespace)
