"""A row's image comes from wherever a dataset can, and from nowhere that the job's class forbids."""

import pytest

from lorakeet.api.class_limits import Limits
from lorakeet.api.job_class import Network
from lorakeet.api.reasons import JobError, Reason
from lorakeet_trainer.data.images.collect import collect_images
from lorakeet_trainer.data.sources.fetch import fetch_data
from tests.support.jobs import jsonl, make_order
from tests.support.vision import as_bytes, chat, picture
from tests.support.web import Hub, self_signed, serving

A, B = as_bytes(picture(0)), as_bytes(picture(1))


def rows(*sources):
    return jsonl([chat("<image>", "a", images=[each]) for each in sources])


def collected(tmp_path, uri, **fields):
    """Each source's bytes, or why it has none."""
    order = make_order(
        {"model": {"uri": "a/b"}, "data": {"train": [{"uri": uri}]}, "output": {"uri": "s3://out"}}, **fields
    )
    data = collect_images(order, fetch_data(order, tmp_path / "scratch/data"), tmp_path / "scratch/images")
    assert data.train[0].warnings == []
    return [each if isinstance(each, str) else data.images.writer.read(each) for each in data.images.found.values()]


def test_in_a_bucket_paths_are_relative_to_the_data_file_and_within_the_prefixes(
    tmp_path, bucket, s3_server, monkeypatch
):
    for name, value in s3_server.keys.items():
        monkeypatch.setenv(name, value)
    bucket.put("team/data/img/a.png", A)
    other, outside = bucket.put("team/b.png", B), bucket.put("team-b/b.png", B)
    limits = {"readable_prefixes": [f"{bucket.uri}/team"]}
    bucket.put("team/data/rows.jsonl", rows("img/a.png", "../b.png", other, "img/gone.png"))
    *found, missing = collected(tmp_path, f"{bucket.uri}/team/data", **limits)
    assert found == [A, B, B]
    assert f"does not exist at {bucket.uri}/team/data/img/gone.png" in missing
    with pytest.raises(JobError, match="is outside"):  # As an older operator gives them.
        collected(
            tmp_path,
            bucket.put("team/data/rows.jsonl", rows(outside)),
            limits=Limits(uri_prefixes=[f"{bucket.uri}/team"]),
        )
    for source in (outside, "../../team-b/b.png", "img/%2e%2e/%2e%2e/%2e%2e/team-b/b.png", "gs://other/b.png"):
        with pytest.raises(JobError, match=r"rows\.jsonl line 2: .* is outside limits\.uriPrefixes") as raised:
            collected(tmp_path, bucket.put("team/data/rows.jsonl", rows("img/a.png", source)), **limits)
        assert raised.value.reason is Reason.NOT_ALLOWED


def test_in_a_pod_a_row_reaches_only_the_data_files_volume(tmp_path):
    for name in ("claim/data/a.png", "cache/a.png", "a.png"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(A)
    pod = {"local": False, "mounts": {f"pvc://{name}": str(tmp_path / name) for name in ("claim", "cache")}}
    outside = [str(tmp_path / "a.png"), f"file://{tmp_path}/a.png", "../../a.png", "pvc://claim/../a.png"]
    outside += ["pvc://cache/a.png", "s3://bucket/a.png", "hf://org/name/a.png", "C:\\photos\\a.png"]
    (tmp_path / "claim/data/rows.jsonl").write_text(rows("a.png", "pvc://claim/data/a.png", *outside))
    found = collected(tmp_path, "pvc://claim/data/rows.jsonl", **pod)
    assert [each == A for each in found] == [True, True] + [False] * len(outside)
    (tmp_path / "claim/data/link.png").symlink_to(tmp_path / "a.png")
    (tmp_path / "claim/data/rows.jsonl").write_text(rows("link.png"))
    with pytest.raises(JobError, match=r"line 1: .* by a symbolic link"):
        collected(tmp_path, "pvc://claim/data/rows.jsonl", **pod)


def test_urls_need_a_listed_host_also_after_a_redirect(tmp_path, monkeypatch):
    tls, certificate = self_signed(tmp_path)
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    pages, asked = {"/set/a.png": (200, {}, A), "/b?sig=secret": (200, {}, B), "/own.png": (403, {}, b"")}, []

    def other_site(request):
        asked.append(request.path)
        return 200, {}, A

    with (
        serving(lambda request: pages.get(request.path, (404, {}, b"")), tls=tls) as site,
        serving(other_site, tls=tls) as other,
    ):
        limits, uri = Limits(https_hosts=[site[8:]]), f"{site}/set/rows.jsonl"
        pages["/set/rows.jsonl"] = 200, {}, rows("a.png", f"{site}/b?sig=secret", "/own.png", "gone.png").encode()
        first, second, private, gone = collected(tmp_path, uri, limits=limits)
        assert (first, second, "answered 403" in private, "answered 404" in gone) == (A, B, True, True)
        pages["/away.png"] = 302, {"Location": f"{other}/a.png"}, b""
        for source in (f"{other}/a.png", f"{other[6:]}/a.png", "/away.png"):
            pages["/set/rows.jsonl"] = 200, {}, rows(source).encode()
            with pytest.raises(JobError, match=r"line 1: .* not in limits\.httpsHosts"):
                collected(tmp_path, uri, limits=limits)
        assert asked == []
        pages["/away.png"] = 503, {}, b""  # An outage must not let data.onInvalidRow skip the row.
        with pytest.raises(JobError) as raised:
            collected(tmp_path, uri, limits=limits)
        assert raised.value.reason is Reason.STORAGE_UNAVAILABLE


def test_a_hub_datasets_images_come_from_the_same_commit(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    hub = Hub()
    hub.push("org/photos", {"data/train.jsonl": rows("../images/a.png", "gone.png").encode(), "images/a.png": A})
    with serving(hub) as url:
        found, missing = collected(tmp_path, "hf://org/photos/data/train.jsonl", network=Network(hub_endpoint=url))
    assert (found, "not found" in missing) == (A, True)
