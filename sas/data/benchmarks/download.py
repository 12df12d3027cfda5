"""Downloading benchmarks into CoOp's directory layout."""

import hashlib
import shutil
import tarfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from zipfile import BadZipFile

from sas.data.benchmarks.registry import BENCHMARKS, detect_benchmark
from sas.data.benchmarks.spec import BenchmarkSpec
from sas.data.checks import check_data
from sas.errors import SasError, format_suggestion, format_truncated_list, get_error_summary
from sas.utils.files import lock_directory
from sas.utils.progress import logger

# The split files of CoOp (Zhou et al., 2022), as redistributed with Cross-Modal Adaptation (Lin et al., 2023).
SPLIT_FILE_BASE_URL = (
    "https://raw.githubusercontent.com/linzhiqiu/cross_modal_adaptation/c0eccb7baa9ab30ba14629c56eb6ce86e53f1016/splits"
)
STAGING_DIRECTORY_NAME = ".downloads"
TIMEOUT_SECONDS = 60
RETRY_COUNT = 3


@dataclass(frozen=True, kw_only=True)
class DownloadSpec:
    """The files of one benchmark. The archive's URL and MD5 are those that torchvision uses.

    Attributes:
        archive_url: The archive that contains the images.
        archive_md5: Its checksum, or None if none is published.
        inner_archive: An archive within the archive, which is extracted too.
        content_directory: The extracted directory that becomes the benchmark's directory.
        split_file_sha256: The checksum of CoOp's split file, or None if the archive defines the splits.
    """

    archive_url: str
    archive_md5: str | None
    inner_archive: str | None = None
    content_directory: str = "."
    split_file_sha256: str | None


DOWNLOADS = {
    "Caltech101": DownloadSpec(
        archive_url="https://data.caltech.edu/records/mzrjq-6wc02/files/caltech-101.zip",
        archive_md5="3138e1922a9193bfa496528edbbc45d0",
        inner_archive="caltech-101/101_ObjectCategories.tar.gz",
        content_directory="caltech-101",
        split_file_sha256="52ce83205ff8ff8a1a18119aad6376120ae35c36e783a984bc560cbf10e73fa5",
    ),
    "OxfordPets": DownloadSpec(
        archive_url="https://www.robots.ox.ac.uk/~vgg/data/pets/data/images.tar.gz",
        archive_md5="5c4f3ee8e5d25df40f4fd59a7f44e54c",
        split_file_sha256="d7f3ffe65b3919f95132e51422894ae18686b83c331fd8c0adcdc3dc2de6301e",
    ),
    "OxfordFlowers": DownloadSpec(
        archive_url="https://www.robots.ox.ac.uk/~vgg/data/flowers/102/102flowers.tgz",
        archive_md5="52808999861908f626f3c1f4e79d11fa",
        split_file_sha256="2f50c42fc1a17ca13c271cb4269b1347bdb43d2be672e34f74a4e4cbfbcca794",
    ),
    "Food101": DownloadSpec(
        archive_url="http://data.vision.ee.ethz.ch/cvl/food-101.tar.gz",
        archive_md5="85eeb15f3717b99a5da872d97d918f87",
        content_directory="food-101",
        split_file_sha256="7c3d456c4f348255e1a363e0ea5118318936488f3ec20d83758e0ee67cb9037c",
    ),
    "FGVCAircraft": DownloadSpec(
        archive_url="https://www.robots.ox.ac.uk/~vgg/data/fgvc-aircraft/archives/fgvc-aircraft-2013b.tar.gz",
        archive_md5=None,
        content_directory="fgvc-aircraft-2013b/data",
        split_file_sha256=None,
    ),
    "SUN397": DownloadSpec(
        archive_url="http://vision.princeton.edu/projects/2010/SUN/SUN397.tar.gz",
        archive_md5="8ca2778205c41d23104230ba66911c7a",
        split_file_sha256="9847f9ef611008073ac42adee6614bbb83f877cfbcfbd3115fc8284e0c8c1c47",
    ),
    "DescribableTextures": DownloadSpec(
        archive_url="https://www.robots.ox.ac.uk/~vgg/data/dtd/download/dtd-r1.0.1.tar.gz",
        archive_md5="fff73e5086ae6bdbea199a49dfb8a4c1",
        content_directory="dtd",
        split_file_sha256="f26ebeccd2b58e68d70f07a0dc39fe49bf7b69024bac34396b954dfd87969c38",
    ),
    "EuroSAT": DownloadSpec(
        archive_url="https://huggingface.co/datasets/torchgeo/eurosat/resolve/"
        "c877bcd43f099cd0196738f714544e355477f3fd/EuroSAT.zip",
        archive_md5="c8fa014336c82ac7804f0398fcb19387",
        split_file_sha256="541503a77d0b26b735d85ec7a3e672804fe0aa466c2e5f07da772cc6c0af8ad2",
    ),
}
MANUAL_DOWNLOAD_NOTES = {
    "ImageNet": "It requires a login at image-net.org.",
    "StanfordCars": "Its original host no longer serves it.",
}


def find_benchmarks(names: Sequence[str]) -> list[BenchmarkSpec]:
    """Return the benchmarks that have these display names or directory names, in any case."""
    spec_by_name = {key.lower(): spec for spec in BENCHMARKS for key in (spec.name, spec.directory_name)}
    for name in names:
        if name.lower() not in spec_by_name:
            choices = [spec.directory_name for spec in BENCHMARKS]
            raise SasError(f"Unknown benchmark '{name}'. {format_suggestion(name, choices)}")
    return list(dict.fromkeys(spec_by_name[name.lower()] for name in names))


def download_benchmark(spec: BenchmarkSpec, root: Path) -> Path:
    """Download, verify and extract a benchmark, and return its directory in `root`.

    An interrupted download resumes. The directory appears only when it is complete, and an existing one is verified
    and never overwritten.
    """
    directory = root / spec.directory_name
    if directory.exists() and any(directory.iterdir()):
        _verify_benchmark(directory, "Complete it, or move it away and run the command again.")
        return directory
    if spec.name not in DOWNLOADS:
        reason = MANUAL_DOWNLOAD_NOTES.get(spec.name, "sas has no download for it.")
        raise SasError(f"{spec.name}: {reason} Follow {spec.source_url} to prepare it in {directory}.")
    download = DOWNLOADS[spec.name]
    staging_directory = root / STAGING_DIRECTORY_NAME / spec.directory_name
    with lock_directory(staging_directory):
        split_path = None
        if download.split_file_sha256:
            split_url = f"{SPLIT_FILE_BASE_URL}/{spec.marker_pattern}"
            split_path = _download_file(split_url, staging_directory, "sha256", download.split_file_sha256)
        archive_path = _download_file(download.archive_url, staging_directory, "md5", download.archive_md5)
        content_directory = _extract_archive(archive_path, download, staging_directory / "extracted")
        if split_path:
            shutil.copyfile(split_path, content_directory / split_path.name)
        _verify_benchmark(content_directory, f"Delete {staging_directory}, and follow {spec.source_url}.")
        content_directory.replace(directory)
    shutil.rmtree(staging_directory)
    return directory


def _download_file(url: str, directory: Path, algorithm: str, expected_digest: str | None) -> Path:
    """Download `url` into `directory`, resuming a partial file. A file with another digest is deleted."""
    import gdown

    path = directory / url.rpartition("/")[2]
    if not path.is_file():
        try:
            gdown.download(url, str(path), use_cookies=False, resume=True, timeout=TIMEOUT_SECONDS, retries=RETRY_COUNT)
        except (OSError, gdown.DownloadError) as error:
            raise SasError(
                f"Cannot download {url} ({get_error_summary(error)}). Run the command again to resume, "
                f"or save the file as {path} first."
            ) from error
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, algorithm).hexdigest()
    if expected_digest and digest != expected_digest:
        path.unlink()
        raise SasError(f"{url} has the {algorithm} {digest}, expected {expected_digest}. Run the command again.")
    return path


def _extract_archive(archive_path: Path, download: DownloadSpec, directory: Path) -> Path:
    """Extract into an emptied `directory`, and return the benchmark's content directory."""
    logger.info(f"Extracting {archive_path.name}")
    shutil.rmtree(directory, ignore_errors=True)
    try:
        shutil.unpack_archive(archive_path, directory)
        if download.inner_archive:
            inner_path = directory / download.inner_archive
            shutil.unpack_archive(inner_path, inner_path.parent)
            inner_path.unlink()
    except (shutil.ReadError, tarfile.TarError, BadZipFile, EOFError) as error:
        raise SasError(
            f"Cannot extract {archive_path} ({get_error_summary(error)}). Delete it, and run the command again."
        ) from error
    return directory / download.content_directory


def _verify_benchmark(directory: Path, fix: str) -> None:
    """Raise unless `directory` is a benchmark that has the published counts and every listed image."""
    if detect_benchmark(directory) is None:
        raise SasError(f"{directory} does not have the benchmark's layout. {fix}")
    if problems := [problem for report in check_data(directory, quick=True) for problem in report.problems]:
        raise SasError(f"{directory} is incomplete. {format_truncated_list(problems, 3, ' ')} {fix}")
