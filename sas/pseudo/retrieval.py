"""`pseudo.source=retrieval`: nearest-neighbor search in a local corpus, by image or by caption."""

import os
from collections.abc import Iterator, Mapping, Sequence
from itertools import batched
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import normalize

from sas.backbones.backbone import Backbone, precompute_embeddings, precompute_text_embeddings
from sas.config import PseudoConfig
from sas.data.duplicates import DuplicateIndex
from sas.data.image_paths import ImagePathResolver
from sas.data.images import View
from sas.data.listing import list_images
from sas.data.table_files import read_table
from sas.distributed import SINGLE_PROCESS, DistributedContext
from sas.errors import SasError
from sas.pseudo.types import PseudoImage

CANDIDATES_PER_IMAGE = 4  # retrieved for each image that the purity filter selects
CORPUS_CHUNK_SIZE = 16384  # embeddings in memory at once


def read_corpus(corpus: Path, requires_captions: bool) -> dict[Path, str]:
    """Return the caption, which may be empty, of each image in a corpus.

    Args:
        corpus: A table with the columns `path` and `caption`, or a directory of images.
        requires_captions: Whether to omit images without a caption. Only then are a directory's captions read, from
            the `.txt` file beside each image.
    """
    if not corpus.exists():
        raise SasError(f"The corpus {corpus} does not exist. Set pseudo.corpus to an image directory or a CSV file.")
    if corpus.is_file():
        captions = _read_corpus_table(corpus)
    else:
        captions = {path: _read_caption_file(path) if requires_captions else "" for path in list_images(corpus)}
    if requires_captions:
        captions = {path: caption for path, caption in captions.items() if caption}
        if not captions:
            raise SasError(
                f"The corpus {corpus} has no captions, which pseudo.retrieve_by=caption requires. "
                "Add a `caption` column, or a .txt file beside each image."
            )
    if not captions:
        raise SasError(f"The corpus {corpus} has no images. Set pseudo.corpus to an image directory or a CSV file.")
    return captions


def search_top_k(queries: Tensor, chunks: Iterator[Tensor], neighbor_count: int) -> Tensor:
    """Find the corpus embeddings that are most similar to each query, in memory that is independent of the corpus size.

    Args:
        queries: Shape (query_count, dimension).
        chunks: Consecutive slices of the corpus embeddings, each of shape (chunk_size, dimension).
        neighbor_count: The maximum number of results per query.

    Returns:
        Corpus indices by descending cosine similarity, shape (query_count, min(neighbor_count, corpus_size)).
    """
    top_scores = queries.new_empty(len(queries), 0)
    top_indices = queries.new_empty(len(queries), 0, dtype=torch.long)
    offset = 0
    for chunk in chunks:
        chunk_scores, chunk_indices = (queries @ normalize(chunk).T).topk(min(neighbor_count, len(chunk)))
        merged_scores = torch.cat([top_scores, chunk_scores], dim=1)
        merged_indices = torch.cat([top_indices, chunk_indices + offset], dim=1)
        top_scores, positions = merged_scores.topk(min(neighbor_count, merged_scores.shape[1]))
        top_indices = merged_indices.gather(1, positions)
        offset += len(chunk)
    return top_indices


class RetrievalSource:
    """Retrieves from `captions`, the result of `read_corpus`, without `excluded_paths` and their near-duplicates."""

    def __init__(
        self,
        backbone: Backbone,
        config: PseudoConfig,
        captions: Mapping[Path, str],
        excluded_paths: Sequence[Path],
        distributed: DistributedContext = SINGLE_PROCESS,
    ) -> None:
        assert config.corpus
        self.corpus = config.corpus
        self.backbone = backbone
        self.config = config
        self.captions = captions
        self.excluded_paths = excluded_paths
        self.distributed = distributed

    def collect_candidates(self, attributes: Sequence[str]) -> Mapping[str, Sequence[PseudoImage]]:
        paths = list(self.captions)
        queries = self.backbone.embed_attributes(attributes)
        chunks = (self._embed_chunk(chunk) for chunk in batched(paths, CORPUS_CHUNK_SIZE, strict=False))
        neighbor_indices = search_top_k(queries, chunks, CANDIDATES_PER_IMAGE * self.config.images)
        duplicate_index = DuplicateIndex(self.excluded_paths)
        corpus_root = self.corpus if self.corpus.is_dir() else self.corpus.parent
        images_by_index = {
            index: _build_pseudo_image(paths[index], self.captions[paths[index]], corpus_root)
            for index in neighbor_indices.unique().tolist()
            if not duplicate_index.find_matches(paths[index])
        }
        return {
            attribute: [images_by_index[index] for index in indices if index in images_by_index]
            for attribute, indices in zip(attributes, neighbor_indices.tolist(), strict=True)
        }

    def _embed_chunk(self, paths: Sequence[Path]) -> Tensor:
        if self.config.retrieve_by == "caption":
            texts = [self.captions[path] for path in paths]
            return precompute_text_embeddings(self.backbone, texts, self.distributed, truncate=True)
        return precompute_embeddings(self.backbone, list(map(View, paths)), self.distributed, "Embedding the corpus")


def _read_corpus_table(path: Path) -> dict[Path, str]:
    table = read_table(path, {"path": None})
    path_column = table.get_required_column("path")
    caption_column = table.find_column("caption")
    captions = table.columns[caption_column] if caption_column else [""] * len(table.line_numbers)
    resolver = ImagePathResolver()
    return {
        resolver.resolve_path(path.parent, table.get_required_cell(path_column, index)): caption
        for index, caption in enumerate(captions)
    }


def _read_caption_file(image_path: Path) -> str:
    caption_path = image_path.with_suffix(".txt")
    return caption_path.read_text(encoding="utf-8-sig", errors="replace").strip() if caption_path.is_file() else ""


def _build_pseudo_image(path: Path, caption: str, corpus_root: Path) -> PseudoImage:
    origin: dict[str, object] = {"retrieved": os.path.relpath(path, corpus_root)}
    if caption:
        origin["caption"] = caption
    return PseudoImage(View(path), origin)
