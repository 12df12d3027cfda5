"""LoRA on CLIP or SigLIP in a plain PyTorch loop. The local loss adds only the lines marked `# SAS`.

    sas pseudo photos --out runs/mine
    python examples/own_loop.py photos runs/mine google/siglip-base-patch16-224

`photos` must contain train/ and test/ directories. The script also runs under `torchrun --nproc-per-node 2`.
"""

import os
import sys

import torch
from peft import LoraConfig, get_peft_model
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler
from torchvision.datasets import ImageFolder
from transformers import AutoModel, AutoProcessor

import sas  # SAS

data_directory, run_directory, backbone_name = sys.argv[1:]
torch.manual_seed(0)
processor = AutoProcessor.from_pretrained(backbone_name)
model = get_peft_model(AutoModel.from_pretrained(backbone_name), LoraConfig(r=2, target_modules=["q_proj", "v_proj"]))
optimizer = torch.optim.AdamW([parameter for parameter in model.parameters() if parameter.requires_grad], lr=1e-3)


def preprocess_image(image):
    return processor(images=image, return_tensors="pt").pixel_values[0]


def score_images(module, pixels, texts):
    """Return logits (image_count, text_count) and image features (image_count, dimension)."""
    input_ids = processor(text=texts, padding="max_length", max_length=64, return_tensors="pt").input_ids
    output = module(pixel_values=pixels, input_ids=input_ids)
    return output.logits_per_image, output.image_embeds


train_set = ImageFolder(f"{data_directory}/train", preprocess_image)
test_set = ImageFolder(f"{data_directory}/test", preprocess_image)
prompts = [f"a photo of a {name}." for name in train_set.classes]
sampler = DistributedSampler(train_set, int(os.getenv("WORLD_SIZE", "1")), int(os.getenv("RANK", "0")))
train_model = model
if "RANK" in os.environ:
    torch.distributed.init_process_group("gloo")
    train_model = DistributedDataParallel(model)

shield = sas.load_shield(run_directory, train_set.classes, preprocess_image)  # SAS
for epoch in range(5):
    sampler.set_epoch(epoch)
    for pixels, labels in DataLoader(train_set, batch_size=4, sampler=sampler):
        logits, _ = score_images(train_model, shield.extend(pixels, labels), prompts + shield.prompts)  # SAS
        logits, local_loss = shield.split(logits)  # SAS
        (cross_entropy(logits, labels) + local_loss).backward()  # SAS
        optimizer.step()
        optimizer.zero_grad()

# The refit is a separate step after training.
refit = shield.refit(lambda pixels: score_images(model, pixels, prompts), DataLoader(train_set, batch_size=16))
with torch.no_grad():
    correct_masks = [
        refit(*score_images(model, pixels, prompts)).argmax(dim=1) == labels
        for pixels, labels in DataLoader(test_set, batch_size=16)
    ]
print(f"Accuracy: {100 * torch.cat(correct_masks).float().mean():.1f}%")
