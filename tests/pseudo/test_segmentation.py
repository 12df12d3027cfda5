import numpy as np
import pytest
import skimage.data
from PIL import Image

from sas.config import PseudoConfig
from sas.errors import SasError
from sas.pseudo.segmentation import (
    ForegroundSegmenter,
    compute_border_coverage,
    find_scene_classes,
    select_max_mass_component,
)
from tests.conftest import CPU


def build_mask(border_column_count):
    """Return a centered 20 x 20 mask that reaches the top and bottom borders in `border_column_count` columns."""
    mask = np.pad(np.ones((10, 10), dtype=bool), 5)
    mask[:, 1 : 1 + border_column_count] = True
    return mask


def test_border_coverage_counts_only_border_pixels():
    assert compute_border_coverage(build_mask(0)) == 0
    assert compute_border_coverage(build_mask(10)) == 0.25


def test_find_scene_classes_applies_dataset_threshold_before_class_threshold():
    assert find_scene_classes(enumerate(map(build_mask, [0, 2, 10, 18, 0]))) == {3}
    assert find_scene_classes(enumerate(map(build_mask, [0, 10, 10]))) == {0, 1, 2}


def test_max_mass_component_ignores_isolated_peak_and_fills_holes():
    heatmap = np.zeros((12, 12))
    heatmap[2:7, 2:7] = 1
    heatmap[4, 4] = 0
    heatmap[10, 10] = 3
    mask = select_max_mass_component(heatmap)
    assert mask.sum() == mask[2:7, 2:7].sum() == 25


def test_max_mass_component_is_empty_for_constant_heatmap():
    assert not select_max_mass_component(np.ones((4, 4))).any()


def test_segmenter_rejects_other_model_types(model_directory):
    with pytest.raises(SasError, match="DINOv2"):
        ForegroundSegmenter(str(model_directory("clip")), CPU).predict_masks([Image.new("RGB", (8, 8))])


@pytest.mark.pretrained
def test_pretrained_segmenter_finds_object_in_corner():
    image = Image.fromarray(skimage.data.grass()).convert("RGB").resize((224, 224))
    image.paste(Image.fromarray(skimage.data.coffee()).resize((96, 80)), (12, 130))
    (mask,) = ForegroundSegmenter(PseudoConfig().object_model, CPU).predict_masks([image])
    assert mask[130:210, 12:108].sum() > 0.8 * mask.sum() > 2000
    assert compute_border_coverage(mask) < 0.2
