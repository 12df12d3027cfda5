import hashlib
import json
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import gdown
import pytest
from werkzeug import Response

from sas.data.benchmarks import download, registry
from sas.data.benchmarks.download import DOWNLOADS, download_benchmark, find_benchmarks
from sas.data.checks import has_published_counts
from sas.data.loading import load_dataset
from sas.errors import SasError
from tests.datasets import create_files

SPLIT_ROWS = {
    split: [[f"{split}{label}.jpg", label, "ab"[label]] for label in (0, 1)] for split in ("train", "val", "test")
}
# The images' directory in each published archive.
ARCHIVE_IMAGE_DIRECTORIES = {
    "Caltech101": "101_ObjectCategories",
    "OxfordPets": "images",
    "OxfordFlowers": "jpg",
    "Food101": "food-101/images",
    "FGVCAircraft": "fgvc-aircraft-2013b/data/images",
    "SUN397": "SUN397",
    "DescribableTextures": "dtd/images",
    "EuroSAT": "2750",
}


def build_archive(name, directory):
    """Return a miniature of the benchmark's archive."""
    image_directory = directory / "content" / ARCHIVE_IMAGE_DIRECTORIES[name]
    create_files(image_directory, *(file_name for rows in SPLIT_ROWS.values() for file_name, _, _ in rows))
    if name == "FGVCAircraft":
        (image_directory.parent / "variants.txt").write_text("a\nb\n")
        for split in SPLIT_ROWS:
            (image_directory.parent / f"images_variant_{split}.txt").write_text(f"{split}0 a\n{split}1 b\n")
    content_directory = directory / "content"
    if name == "Caltech101":
        shutil.make_archive(directory / "outer/caltech-101/101_ObjectCategories", "gztar", content_directory)
        content_directory = directory / "outer"
    archive_format = "zip" if DOWNLOADS[name].archive_url.endswith(".zip") else "gztar"
    return Path(shutil.make_archive(directory / "archive", archive_format, content_directory)).read_bytes()


@pytest.fixture
def serve_benchmark(httpserver, tmp_path, monkeypatch):
    """Point one benchmark's download at the loopback server. Returns its specification and the served files."""
    files = {}

    def handle_request(request):
        content = files[request.path.rpartition("/")[2]]
        return Response(content).make_conditional(request, accept_ranges=True, complete_length=len(content))

    def serve(name):
        spec = replace(find_benchmarks([name])[0], class_count=2, split_sizes=(2, 2, 2))
        archive_name = DOWNLOADS[name].archive_url.rpartition("/")[2]
        files[archive_name] = build_archive(name, tmp_path / "server")
        files[spec.marker_pattern] = json.dumps(SPLIT_ROWS).encode()
        for file_name in files:
            httpserver.expect_request(f"/{file_name}").respond_with_handler(handle_request)
        local_download = replace(
            DOWNLOADS[name],
            archive_url=httpserver.url_for(f"/{archive_name}"),
            archive_md5=hashlib.md5(files[archive_name]).hexdigest(),
            split_file_sha256=DOWNLOADS[name].split_file_sha256
            and hashlib.sha256(files[spec.marker_pattern]).hexdigest(),
        )
        monkeypatch.setattr(download, "DOWNLOADS", {name: local_download})
        monkeypatch.setattr(download, "SPLIT_FILE_BASE_URL", httpserver.url_for("").rstrip("/"))
        monkeypatch.setattr(download, "RETRY_COUNT", 0)
        monkeypatch.setattr(registry, "BENCHMARKS", (spec,))
        return spec, files

    return serve


@pytest.mark.parametrize("name", DOWNLOADS)
def test_download_prepares_coop_layout_once(name, serve_benchmark, httpserver, tmp_path):
    spec, _ = serve_benchmark(name)
    directory = download_benchmark(spec, tmp_path / "root")
    assert directory == tmp_path / "root" / spec.directory_name
    assert has_published_counts(load_dataset(directory))
    request_count = len(httpserver.log)
    assert (download_benchmark(spec, tmp_path / "root"), len(httpserver.log)) == (directory, request_count)


def test_download_resumes_interrupted_transfer(serve_benchmark, httpserver, tmp_path, monkeypatch):
    spec, files = serve_benchmark("EuroSAT")
    content = files["EuroSAT.zip"]
    monkeypatch.setattr(sys.modules[gdown.download.__module__], "CHUNK_SIZE", 100)
    headers = {"Content-Length": str(len(content))}
    httpserver.expect_oneshot_request("/EuroSAT.zip").respond_with_response(
        Response(iter([content[:300]]), headers=headers)
    )
    with pytest.raises(SasError, match="again to resume"):
        download_benchmark(spec, tmp_path / "root")
    assert not (tmp_path / "root/eurosat").exists()
    assert has_published_counts(load_dataset(download_benchmark(spec, tmp_path / "root")))
    assert httpserver.log[-1][0].headers["Range"] == "bytes=300-"


@pytest.mark.parametrize(("file_name", "algorithm"), [("EuroSAT.zip", "md5"), ("split_zhou_EuroSAT.json", "sha256")])
def test_download_rejects_checksum_mismatch(file_name, algorithm, serve_benchmark, tmp_path):
    spec, files = serve_benchmark("EuroSAT")
    files[file_name] += b" "
    with pytest.raises(SasError, match=f"{file_name} has the {algorithm}"):
        download_benchmark(spec, tmp_path / "root")
    assert not (tmp_path / "root/eurosat").exists()


def test_download_verifies_counts(serve_benchmark, tmp_path, monkeypatch):
    spec, _ = serve_benchmark("EuroSAT")
    monkeypatch.setattr(registry, "BENCHMARKS", (replace(spec, split_sizes=(2, 2, 3)),))
    with pytest.raises(SasError, match="2 test images, and the published set has 3"):
        download_benchmark(spec, tmp_path / "root")
    assert not (tmp_path / "root/eurosat").exists()


def test_download_keeps_existing_directory(serve_benchmark, tmp_path):
    spec, _ = serve_benchmark("EuroSAT")
    create_files(tmp_path, "root/eurosat/notes.txt")
    with pytest.raises(SasError, match="move it away"):
        download_benchmark(spec, tmp_path / "root")
    assert [path.name for path in (tmp_path / "root/eurosat").iterdir()] == ["notes.txt"]


def test_download_names_source_of_manual_benchmark(tmp_path):
    with pytest.raises(SasError, match=r"login at image-net\.org"):
        download_benchmark(find_benchmarks(["imagenet"])[0], tmp_path)
