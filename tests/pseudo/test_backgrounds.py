from collections import Counter

import numpy as np
import pytest
from PIL import Image

from sas.config import PseudoConfig
from sas.data.dataset import Sample
from sas.pseudo.backgrounds import BackgroundExtractor, BackgroundSource, assign_swap_backgrounds
from sas.pseudo.segmentation import ForegroundSegmenter
from sas.pseudo.types import PseudoImage

RED = (220, 0, 0)
GREEN = (0, 200, 0)
BLUE = (0, 0, 220)
BLACK = (0, 0, 0)


@pytest.fixture
def create_extractor(tiny_backbone, model_directory, tmp_path, monkeypatch):
    """Provide extractors for two shots, a red square on green and on blue, with a segmenter that selects red."""
    for name, color, square_box in [("green", GREEN, (4, 4, 16, 16)), ("blue", BLUE, (18, 18, 30, 30))]:
        image = Image.new("RGB", (32, 32), color)
        image.paste(RED, square_box)
        image.save(tmp_path / f"{name}.png")
    monkeypatch.setattr(
        ForegroundSegmenter, "predict_masks", lambda self, images: [np.asarray(image)[..., 0] > 100 for image in images]
    )
    shots = [Sample(tmp_path / "green.png", 0), Sample(tmp_path / "blue.png", 1)]
    return lambda: BackgroundExtractor(shots, tiny_backbone(), PseudoConfig(object_model=str(model_directory("dino"))))


def extract_all_backgrounds(extractor):
    return extractor.extract_backgrounds(extractor.shots)


def assert_diagonal_color(view, coordinate, expected):
    assert view.load().getpixel((coordinate, coordinate)) == pytest.approx(expected, abs=25)


def test_background_source_inpaints_foreground_and_records_shot(create_extractor, tmp_path):
    extractor = create_extractor()
    background, _ = BackgroundSource(extractor, extractor.shots, tmp_path).collect_candidates(["grass"])["grass"]
    assert background.origin == {"crop_of": "green.png"}
    assert background.shot == extractor.shots[0]
    assert_diagonal_color(background.view, 10, GREEN)


def test_swap_combines_foreground_with_other_background(create_extractor, tmp_path):
    extractor = create_extractor()
    _, background = BackgroundSource(extractor, extractor.shots, tmp_path).collect_candidates(["grass"])["grass"]
    (swap,) = extractor.composite_swaps([(extractor.shots[0], background)])
    assert_diagonal_color(swap.view, 10, RED)
    assert_diagonal_color(swap.view, 24, BLUE)


def test_backgrounds_are_cached_by_image_content(create_extractor, tmp_path, monkeypatch):
    expected = extract_all_backgrounds(create_extractor())
    with monkeypatch.context() as patch:
        patch.setattr(ForegroundSegmenter, "predict_masks", None)
        assert extract_all_backgrounds(create_extractor()) == expected
    Image.new("RGB", (32, 32), BLACK).save(tmp_path / "green.png")
    assert_diagonal_color(extract_all_backgrounds(create_extractor())[0], 10, BLACK)


def test_corrupt_cached_images_are_regenerated(create_extractor, cache_directory):
    extract_all_backgrounds(create_extractor())
    for path in (cache_directory / "pictures").iterdir():
        path.write_bytes(path.read_bytes()[:50])
    assert_diagonal_color(extract_all_backgrounds(create_extractor())[0], 10, GREEN)


def test_background_is_black_if_foreground_fills_image(create_extractor, tmp_path):
    Image.new("RGB", (32, 32), RED).save(tmp_path / "green.png")
    assert_diagonal_color(extract_all_backgrounds(create_extractor())[0], 10, BLACK)


def test_assign_swap_backgrounds_uses_each_background_of_other_class_once(dataset):
    shots = [shot for shot in dataset.train if shot.label < 2]
    images = {"snow": [PseudoImage(shot.view, {}, shot) for shot in shots]}
    pairs = assign_swap_backgrounds(shots, images, {0: ["snow"]})
    assert Counter(background.shot for _, background in pairs) == Counter(shots)
    assert all(shot.label != background.shot.label for shot, background in pairs)


def test_assign_swap_backgrounds_skips_classes_that_share_the_attribute(dataset):
    images = {"snow": [PseudoImage(dataset.test[0].view, {})]}
    pairs = assign_swap_backgrounds(dataset.train, images, {0: ["snow"], 1: ["snow"]})
    assert {shot.label for shot, _ in pairs} == {2}
