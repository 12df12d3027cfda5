from types import SimpleNamespace

import pytest
import torch
from PIL import Image

from sas.config import DiffusionConfig, MllmConfig, PseudoConfig
from sas.data.classes import build_pseudo_category
from sas.data.images import View, load_image
from sas.errors import SasError
from sas.mllm.client import MllmClient
from sas.pseudo.diffusion import DiffusionSource
from sas.pseudo.filtering import filter_pseudo_images
from sas.pseudo.retrieval import RetrievalSource, read_corpus, search_top_k
from sas.pseudo.types import PseudoImage
from sas.utils.files import hash_file
from tests.chat_server import serve_chat_completions
from tests.conftest import CPU
from tests.images import save_image


def test_filter_selects_top_k_and_gate_drops_class_objects(dataset, monkeypatch):
    # Coordinates are (snow, moss, any class).
    features = {"faint": [1, 0, 0.5], "pure": [1, 0, 0], "object": [3, 0, 3.1], "mixed": [1, 1.2, 0]}
    monkeypatch.setattr(
        "sas.pseudo.filtering.precompute_embeddings",
        lambda backbone, views, *_: torch.tensor([features[view.path] for view in views]),
    )
    backbone = SimpleNamespace(
        embed_texts=lambda texts: torch.eye(3)[[2] * len(texts)],
        embed_attributes=lambda texts: torch.eye(3)[:2],
    )
    images = [PseudoImage(View(name), {}) for name in features]
    source = SimpleNamespace(collect_candidates=lambda attributes: dict.fromkeys(attributes, images))

    def select_images(**settings):
        config = PseudoConfig(images=3, **settings)
        selected = filter_pseudo_images(source, ["snow", "moss"], dataset.classes, backbone, config)
        return [[image.view.path for image in attribute_images] for attribute_images in selected.values()]

    assert select_images(gate=False)[0] == ["pure", "faint", "object"]
    assert select_images() == [["pure", "faint", "mixed"], []]


def test_search_top_k_equals_unchunked_search():
    rng = torch.Generator().manual_seed(0)
    queries = torch.randn(3, 8, generator=rng)
    corpus = torch.randn(50, 8, generator=rng)
    expected = (queries @ torch.nn.functional.normalize(corpus).T).topk(9).indices
    assert torch.equal(search_top_k(queries, iter(corpus.split(7)), 9), expected)


@pytest.fixture
def corpus(tmp_path):
    for index in range(12):
        save_image(tmp_path / "corpus" / f"{index}.png", (20 * index, 100, 250 - 20 * index), index)
    return tmp_path / "corpus"


def retrieve_paths(backbone, excluded_paths=(), **settings):
    config = PseudoConfig(source="retrieval", images=2, **settings)
    captions = read_corpus(config.corpus, config.retrieve_by == "caption")
    source = RetrievalSource(backbone, config, captions, excluded_paths)
    return [image.view.path for image in source.collect_candidates(["snow"])["snow"]]


def test_retrieval_by_image_ranks_by_similarity_and_excludes_test_duplicates(corpus, tiny_backbone, tmp_path):
    backbone = tiny_backbone()
    paths = sorted(corpus.iterdir())
    similarities = torch.cosine_similarity(
        backbone.embed_images([View(path) for path in paths]),
        backbone.embed_texts([build_pseudo_category("snow").prompt]),
    )
    ranked_paths = [paths[index] for index in similarities.argsort(descending=True)]
    assert retrieve_paths(backbone, corpus=corpus) == ranked_paths[:8]
    load_image(ranked_paths[0]).resize((160, 144), Image.Resampling.LANCZOS).save(tmp_path / "test.jpg", quality=95)
    assert retrieve_paths(backbone, [tmp_path / "test.jpg"], corpus=corpus) == ranked_paths[1:8]


def test_retrieval_by_caption_reads_tables_and_text_files(corpus, tiny_backbone):
    with pytest.raises(SasError, match="no captions"):
        retrieve_paths(tiny_backbone(), corpus=corpus, retrieve_by="caption")
    captions = {"3": "a dog " * 90, "5": "a photo of snow.", "7": "a kitchen"}
    (corpus / "list.csv").write_text(
        "path,caption\n" + "\n".join(f"{index}.png,{text}" for index, text in captions.items())
    )
    for index, text in captions.items():
        (corpus / f"{index}.txt").write_text(text)
    for source in (corpus, corpus / "list.csv"):
        paths = retrieve_paths(tiny_backbone(), corpus=source, retrieve_by="caption")
        assert (paths[0].name, len(paths)) == ("5.png", 3)


@pytest.fixture
def create_source(model_directory, httpserver):
    mllm_client = MllmClient(MllmConfig(**serve_chat_completions(httpserver)), CPU)
    config = DiffusionConfig(model=str(model_directory("diffusion")), candidates=6, steps=2)
    return lambda seed=1: DiffusionSource(config, mllm_client, CPU, seed)


def hash_generated_images(source):
    return [hash_file(image.view.path) for image in source.collect_candidates(["snow"])["snow"]]


def test_diffusion_cycles_prompts_is_seeded_and_resumes(create_source, httpserver):
    images = create_source().collect_candidates(["snow"])["snow"]
    assert [image.origin["prompt"] for image in images] == [f"snow in style {index}" for index in (1, 2, 3, 4, 5, 1)]
    first_hashes = hash_generated_images(create_source())
    assert len(set(first_hashes + hash_generated_images(create_source(seed=2)))) == 12

    images[2].view.path.unlink()
    resumed_source = create_source()
    decoder_calls = []
    resumed_source.pipeline.vae.decoder.register_forward_hook(lambda *_: decoder_calls.append(1))
    assert hash_generated_images(resumed_source) == first_hashes
    assert len(decoder_calls) == len(httpserver.log) == 1


def test_diffusion_regenerates_flagged_images(create_source):
    source = create_source()
    flags = iter([False, True, True, False, False, False, True, False, False])

    def run_safety_checker(image, device, dtype):
        is_flagged = next(flags)
        return (image * 0 if is_flagged else image), [is_flagged]

    source.pipeline.run_safety_checker = run_safety_checker
    images = source.collect_candidates(["snow"])["snow"]
    assert [image.origin["redrawn"] for image in images] == [0, 0, 0, 0, 1, 2]
    assert all(image.view.load().getbbox() for image in images)
