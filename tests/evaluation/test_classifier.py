import os
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from sas.backbones.backbone import ImageBatch
from sas.data.dataset import get_views
from sas.data.images import View
from sas.distributed import SINGLE_PROCESS, DistributedContext
from sas.evaluation.classifier import Classifier, score_views
from sas.methods.building import build_method

EVENT_TIMEOUT_SECONDS = 30


@pytest.fixture
def decode_counts(monkeypatch):
    counts = Counter()
    load_view = View.load
    monkeypatch.setattr(View, "load", lambda view: counts.update([view]) or load_view(view))
    return counts


@pytest.fixture
def scorers(tiny_backbone, dataset):
    """Zero-shot and two MaPLe models with different weights, as in a run with the local loss."""
    methods = [build_method(name, {}, tiny_backbone(), dataset.classes) for name in ("zero_shot", "maple", "maple")]
    with torch.no_grad():
        methods[2].context += 1
    return [(method, dataset.classes) for method in methods]


def test_score_views_decodes_each_image_once_and_matches_direct_calls(scorers, tiny_backbone, dataset, decode_counts):
    backbone = tiny_backbone()
    views = get_views(dataset.test)
    scores = score_views(scorers, views)
    assert_close(backbone.embed_images(views), scores.features, atol=0, rtol=0)
    assert decode_counts == dict.fromkeys(views, 1)

    images = ImageBatch(backbone.load_pixel_values(views))
    for method, classes in scorers:
        assert_close(scores.logits[method, classes], method(images, classes).logits, atol=1e-4, rtol=0)


def test_score_views_runs_each_tower_only_for_outputs_that_are_read(scorers, tiny_backbone, dataset):
    backbone = tiny_backbone()
    views = get_views(dataset.test)
    assert len(views) > backbone.batch_size
    backbone.embed_images(views[:5])
    counts = Counter()

    def count_images(tower, arguments):
        counts["prompted images" if arguments[1] else "frozen images"] += len(arguments[0])

    backbone._recent_text_passes.clear()
    with (
        backbone.image.register_forward_pre_hook(count_images),
        backbone.text.register_forward_pre_hook(lambda *_: counts.update(["text passes"])),
    ):
        score_views([*scorers, scorers[1]], views)
        assert counts == {"prompted images": 2 * len(views), "frozen images": len(views) - 5, "text passes": 3}
        counts.clear()
        Classifier(scorers[1][0]).predict_logits(get_views(dataset.validation), dataset.classes)
        assert counts == {"prompted images": len(dataset.validation)}


@pytest.mark.parametrize("method_name", ["zero_shot", "maple"])
def test_score_views_decodes_next_batch_during_forward_pass(method_name, tiny_backbone, dataset, monkeypatch):
    backbone = tiny_backbone()
    views = get_views(dataset.test)
    forward_started = threading.Event()
    last_view_decoded = threading.Event()
    load_view = View.load

    def load_during_forward_pass(view):
        if view == views[-1]:
            assert forward_started.wait(EVENT_TIMEOUT_SECONDS)
            last_view_decoded.set()
        return load_view(view)

    def wait_for_decoding(*_):
        forward_started.set()
        assert last_view_decoded.wait(EVENT_TIMEOUT_SECONDS)

    monkeypatch.setattr(View, "load", load_during_forward_pass)
    with backbone.image.register_forward_pre_hook(wait_for_decoding):
        score_views([(build_method(method_name, {}, backbone, dataset.classes), dataset.classes)], views)
    assert last_view_decoded.is_set()


def test_embed_images_decodes_with_one_thread_per_allowed_cpu(tiny_backbone, dataset, monkeypatch):
    monkeypatch.setattr(os, "process_cpu_count", lambda: 6)
    monkeypatch.delenv("SLURM_CPUS_PER_TASK", raising=False)
    barrier = threading.Barrier(6, timeout=EVENT_TIMEOUT_SECONDS)
    thread_ids = set()
    load_view = View.load

    def load_with_other_threads(view):
        thread_ids.add(threading.get_ident())
        barrier.wait()
        return load_view(view)

    monkeypatch.setattr(View, "load", load_with_other_threads)
    tiny_backbone().embed_images(get_views(dataset.test))
    assert len(thread_ids) == 6


@pytest.mark.parametrize("view_count", [1, 11])
def test_score_views_gives_every_rank_the_single_process_result(view_count, tiny_backbone, dataset):
    views = get_views(dataset.test)[:view_count]
    barrier = threading.Barrier(2, timeout=EVENT_TIMEOUT_SECONDS)
    values_by_rank = [None, None]

    class ThreadContext(DistributedContext):
        def all_gather(self, value):
            values_by_rank[self.rank] = value
            barrier.wait()
            values = list(values_by_rank)
            barrier.wait()
            return values

    def build_scorers():
        backbone = replace(tiny_backbone())  # each rank has its own in-memory caches
        return [(build_method(name, {}, backbone, dataset.classes), dataset.classes) for name in ("coop", "maple")]

    def compute_outputs(scorers, distributed):
        scores = score_views(scorers, views, distributed=distributed)
        return scores.features, [scores.logits[scorer] for scorer in scorers]

    with ThreadPoolExecutor(2) as executor:
        contexts = [ThreadContext(rank, world_size=2) for rank in range(2)]
        outputs_by_rank = list(executor.map(compute_outputs, [build_scorers(), build_scorers()], contexts))
    assert_close(outputs_by_rank, [compute_outputs(build_scorers(), SINGLE_PROCESS)] * 2, atol=1e-4, rtol=0)
