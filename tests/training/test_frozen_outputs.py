import pytest
from torch.testing import assert_close

from sas.config import TrainConfig
from sas.methods.building import build_method
from sas.testing.fixture import TRAIN_CONFIG, TRAINING_CLASSES, generate_fixture_images
from sas.training import frozen_outputs
from sas.training.trainer import train_method


@pytest.fixture
def train(tiny_backbone, tmp_path):
    """Return the trained state, the number of images that entered the first block, and the number of views."""
    images = generate_fixture_images(tmp_path)

    def train(name, **attributes):
        method = build_method(name, {}, tiny_backbone(), TRAINING_CLASSES)
        vars(method).update(attributes)
        image_counts = []
        first_block = method.backbone.image.blocks[0]
        with first_block.register_forward_pre_hook(lambda _, inputs: image_counts.append(len(inputs[0]))):
            config = TrainConfig(**TRAIN_CONFIG.model_dump() | {"optimiser": "sgd"})
            train_method(method, TRAINING_CLASSES, images.shots, config, 1, images.pseudo)
        return method.state_dict(), sum(image_counts), len(images.shots) + len(images.pseudo.images)

    return train


def test_blocks_before_first_edit_run_once_per_view(train):
    state, image_count, view_count = train("mmrlpp")
    expected_state, uncached_image_count, _ = train("mmrlpp", frozen_block_count=0, reads_frozen_features=False)
    assert image_count == view_count < uncached_image_count
    assert_close(state, expected_state)


def test_frozen_features_are_computed_once_per_view(train):
    state, image_count, view_count = train("promptsrc")
    expected_state, uncached_image_count, _ = train("promptsrc", reads_frozen_features=False)
    assert image_count == uncached_image_count - TRAIN_CONFIG.max_steps * TRAIN_CONFIG.batch_size + view_count
    assert_close(state, expected_state)


def test_views_beyond_memory_limit_are_recomputed_with_equal_results(train, monkeypatch):
    expected_state, _, view_count = train("mmrlpp")
    monkeypatch.setattr(frozen_outputs, "MAX_STORED_BYTES", 10_000)
    state, image_count, _ = train("mmrlpp")
    assert image_count > view_count
    assert_close(state, expected_state, atol=0, rtol=0)
