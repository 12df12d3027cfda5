import pytest
import torch
from torch.testing import assert_close

from sas.backbones import ops
from sas.backbones.adapting import AdaptedTowers
from sas.backbones.edits import Edit
from sas.backbones.hardware import Hardware
from sas.backbones.loading import load_backbone
from sas.backbones.sequence_packing import plan_packing
from sas.errors import SasError
from tests.conftest import CPU

VIT_NAMES = ["clip", "siglip", "open_clip"]
CLASS_NAMES = [
    "cat.",
    "great pyrenees.",
    "737-800.",
    "cat.",
    *(f"{'long ' * (index % 5)}name {index}." for index in range(30)),
]


def test_sequence_packing_is_causal_with_eager_attention(model_directory, tiny_backbone):
    eager = load_backbone(str(model_directory("clip")), CPU)
    eager.text.blocks[0].self_attn.config._attn_implementation = "eager"
    assert_close(eager.encode_texts(CLASS_NAMES), tiny_backbone().encode_texts(CLASS_NAMES), atol=1e-5, rtol=0)


def encode_reference_text(tower, text, context, edits):
    """Encode one text without sequence packing."""
    ids = list(tower.tokenizer.build_input_ids(text, len(context)))
    start = len(tower.tokenizer.start_ids)
    ids += [] if tower.causal else [tower.tokenizer.padding_id] * (tower.tokenizer.context_length - len(ids))
    states = tower.token_embedding(torch.tensor(ids).clamp(min=0))
    states = torch.cat([states[:start], context, states[start + len(context) :]]) + tower.positions[: len(ids)]
    for index, block in enumerate(tower.blocks):
        for edit in (edit for edit in edits if edit.block == index):
            end = start if edit.insert else start + len(edit.tokens)
            tokens = edit.tokens if edit.insert else edit.keep * states[start:end] + (1 - edit.keep) * edit.tokens
            states = torch.cat([states[:start], tokens, states[end:]])
        mask = torch.full((len(states),) * 2, -torch.inf).triu(1)[None, None] if tower.causal else None
        states = block(states[None], **{tower.mask_argument: mask})[0]
    return tower.projection(tower.final_norm(states[-1]))


@pytest.mark.parametrize("name", VIT_NAMES)
@pytest.mark.parametrize("chunk_tokens", [4096, 60])
def test_encode_texts_matches_unpacked_reference_with_edits_groups_and_chunks(
    name, chunk_tokens, tiny_backbone, monkeypatch
):
    monkeypatch.setattr(ops, "CPU_CHECKPOINTING_TOKEN_COUNT", chunk_tokens)
    torch.manual_seed(0)
    backbone = tiny_backbone(name)
    names = CLASS_NAMES[:9]
    leaves = [torch.randn(*shape, 32, requires_grad=True) for shape in [(2, 1, 3), (2,), (9, 4)]]
    context, inserted, per_text_tokens = leaves

    def build_edits(text_tokens):
        return [Edit(1, inserted, insert=True), Edit(2, text_tokens, keep=0.25)]

    actual = backbone.encode_texts(names, context, build_edits(per_text_tokens))
    expected = torch.stack(
        [
            encode_reference_text(backbone.text, text, group[0], build_edits(text_tokens))
            for group in context
            for text, text_tokens in zip(names, per_text_tokens, strict=True)
        ]
    ).view_as(actual)
    assert_close(actual, expected, atol=1e-4, rtol=0)
    direction = torch.randn_like(actual)
    gradients = [torch.autograd.grad(features, leaves, direction) for features in (actual, expected)]
    assert_close(*gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["siglip", "open_clip_siglip"])
def test_siglip_last_text_block_computes_one_token_per_text(name, tiny_backbone):
    backbone = tiny_backbone(name)
    shapes = []
    with backbone.text.blocks[-1].mlp.register_forward_hook(lambda _, inputs, output: shapes.append(output.shape[:2])):
        backbone.encode_texts(CLASS_NAMES[:3])
    assert shapes == [(3, 1)]


def test_plan_packing_adds_little_padding():
    lengths = tuple(5 + 2 + index % 5 for index in range(1000))
    packing = plan_packing(lengths, 5, torch.device("cpu"))
    assert packing.pack_indices.numel() < 1.1 * sum(length - 5 for length in lengths)
    assert packing.pack_indices.shape[1] < 150


def test_encode_texts_detects_in_place_context_change(tiny_backbone):
    backbone = tiny_backbone()
    context = torch.zeros(2, 32)
    with torch.no_grad():
        before = backbone.encode_texts(CLASS_NAMES, context)
        context[0, 0] = 1
        assert not torch.allclose(backbone.encode_texts(CLASS_NAMES, context), before)


@pytest.mark.parametrize("name", VIT_NAMES)
def test_visual_prompts_change_features_but_are_not_pooled(name, tiny_backbone):
    backbone = tiny_backbone(name)
    pixels = torch.randn(2, 3, 32, 32)
    trace = backbone.trace_images(pixels, [Edit(0, torch.randn(3, 48), insert=True)], output_blocks=[2])
    assert trace.prompts.shape == (2, 3, 48)
    assert_close(trace.features, backbone.image.pool(trace.states[2][:, :-3]))
    assert not torch.allclose(trace.features, backbone.encode_images(pixels))


@pytest.mark.parametrize("name", VIT_NAMES)
def test_last_image_block_pruning_preserves_outputs(name, tiny_backbone):
    backbone = tiny_backbone(name)
    pixels = torch.randn(2, 3, 32, 32)
    edits = [Edit(0, torch.randn(3, 48), insert=True)]
    pruned = backbone.trace_images(pixels, edits)
    unpruned = backbone.trace_images(pixels, edits, output_blocks=[2])
    assert_close((pruned.features, pruned.prompts), (unpruned.features, unpruned.prompts), atol=1e-5, rtol=0)


@pytest.mark.parametrize("adapted", [False, True])
def test_gradient_checkpointing_saves_memory_and_preserves_gradients(adapted, tiny_backbone, monkeypatch):
    towers = AdaptedTowers(tiny_backbone()).tune_image_norms()
    pixels = torch.randn(8, 3, 32, 32)
    prompt = torch.randn(3, 48, requires_grad=True)
    saved_sizes = []
    gradients = []
    for threshold in (4096, 100):
        monkeypatch.setattr(ops, "CPU_CHECKPOINTING_TOKEN_COUNT", threshold)
        saved_sizes.append([])
        with torch.autograd.graph.saved_tensors_hooks(
            lambda tensor: saved_sizes[-1].append(tensor.numel()) or tensor, lambda tensor: tensor
        ):
            edits = [Edit(0, prompt, insert=True)]
            features = towers.encode_images(pixels) if adapted else tiny_backbone().encode_images(pixels, edits)
        gradients.append(torch.autograd.grad(features.square().sum(), [*towers.parameters()] if adapted else prompt))
    assert_close(*gradients)
    assert sum(saved_sizes[1]) < sum(saved_sizes[0]) / 3


def test_encode_images_rejects_visual_prompts_on_resnet(tiny_backbone):
    with pytest.raises(SasError, match="needs a ViT"):
        tiny_backbone("open_clip_resnet").encode_images(torch.randn(1, 3, 64, 64), [Edit(0, torch.randn(1, 8))])


@pytest.mark.parametrize("name", VIT_NAMES)
def test_bf16_approximates_fp32_and_keeps_fp32_gradients(name, tiny_backbone, model_directory):
    fp32_backbone = tiny_backbone(name)
    bf16_backbone = load_backbone(str(model_directory(name)), Hardware(CPU.device, "bf16"))
    context = fp32_backbone.get_token_embeddings("a photo").requires_grad_()
    pixels = torch.randn(2, 3, 32, 32)
    features = bf16_backbone.encode_texts(CLASS_NAMES[:3], context)
    features.sum().backward()
    assert features.dtype == context.grad.dtype == torch.float32
    assert torch.cosine_similarity(features, fp32_backbone.encode_texts(CLASS_NAMES[:3], context)).min() > 0.99
    assert (
        torch.cosine_similarity(bf16_backbone.encode_images(pixels), fp32_backbone.encode_images(pixels)).min() > 0.99
    )
    assert bf16_backbone.fingerprint != fp32_backbone.fingerprint


def test_embed_texts_rejects_overlong_text(tiny_backbone):
    with pytest.raises(SasError, match="room for 75"):
        tiny_backbone().embed_texts(["word " * 80])


def test_iterated_pixel_values_equal_loaded_ones(tiny_backbone, dataset):
    backbone = tiny_backbone()
    views = [sample.view for sample in dataset.test]
    batches = list(backbone.iterate_pixel_values(views))
    assert len(batches) > 1
    assert torch.equal(torch.cat(batches), backbone.load_pixel_values(views))
