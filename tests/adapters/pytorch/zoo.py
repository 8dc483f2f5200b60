"""Small seeded models of each family, with a batch for each."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

VOCABULARY = 512


class Case(NamedTuple):
    model: nn.Module
    kwargs: dict


class UNet(nn.Module):
    def __init__(self, widths=(16, 32, 64)):
        super().__init__()
        self.down = nn.ModuleList(map(self.block, (3, *widths), widths))
        narrow = widths[-2::-1]
        self.grow = nn.ModuleList(nn.ConvTranspose2d(2 * w, w, 2, stride=2) for w in narrow)
        self.up = nn.ModuleList(self.block(2 * w, w) for w in narrow)
        self.head = nn.Conv2d(widths[0], 4, 1)

    @staticmethod
    def block(before, after):
        return nn.Sequential(
            *(nn.Conv2d(before, after, 3, padding=1), nn.BatchNorm2d(after), nn.ReLU(inplace=True)),
            *(nn.Conv2d(after, after, 3, padding=1), nn.GroupNorm(4, after), nn.SiLU()),
            nn.Dropout2d(0.1),
        )

    def forward(self, images, labels):
        skips, x = [], images
        for block in self.down[:-1]:
            skips.append(block(x))
            x = F.max_pool2d(skips[-1], 2)
        x = self.down[-1](x)
        for grow, block in zip(self.grow, self.up, strict=True):
            x = block(torch.cat([skips.pop(), grow(x)], dim=1))
        return {"loss": F.cross_entropy(self.head(x), labels)}


def tokens(batch=4, seq=64):
    ids = torch.randint(VOCABULARY, (batch, seq))
    labels = ids.clone()
    labels[0, :5] = -100
    return {"input_ids": ids, "labels": labels}


def images(size):
    return {"pixel_values": torch.randn(8, 3, size, size), "labels": torch.randint(2, (8,))}


def padded():
    batch = tokens()
    batch["attention_mask"] = torch.ones_like(batch["input_ids"])
    batch["attention_mask"][1, -9:] = 0
    return batch


TEXT = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 0}
ENCODER = {
    "hidden_size": 64,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
DECODER = TEXT | ENCODER | {"num_key_value_heads": 2, "use_cache": False}
DROPOUT = {"hidden_dropout_prob": 0.1, "attention_probs_dropout_prob": 0.1}

BUILDERS = {
    "gpt2": lambda: (
        hf.GPT2LMHeadModel(hf.GPT2Config(n_layer=2, n_embd=64, n_head=4, n_positions=64, **TEXT)),
        tokens(),
    ),
    "llama": lambda: (hf.LlamaForCausalLM(hf.LlamaConfig(**DECODER)), tokens()),
    "bert": lambda: (
        hf.BertForMaskedLM(hf.BertConfig(max_position_embeddings=64, **TEXT, **ENCODER)),
        padded(),
    ),
    "t5": lambda: (
        hf.T5ForConditionalGeneration(
            hf.T5Config(
                vocab_size=VOCABULARY,
                d_model=64,
                d_kv=16,
                d_ff=256,
                num_layers=2,
                num_decoder_layers=1,
                num_heads=4,
                decoder_start_token_id=0,
            )
        ),
        tokens(),
    ),
    "vit": lambda: (
        hf.ViTForImageClassification(
            hf.ViTConfig(image_size=32, patch_size=4, **ENCODER, **DROPOUT)
        ),
        images(32),
    ),
    "resnet": lambda: (
        hf.ResNetForImageClassification(
            hf.ResNetConfig(embedding_size=16, hidden_sizes=[64, 128], depths=[2, 2])
        ),
        images(64),
    ),
    "mixtral": lambda: (
        hf.MixtralForCausalLM(
            hf.MixtralConfig(num_local_experts=4, attention_dropout=0.1, **DECODER)
        ),
        tokens(),
    ),
    "unet": lambda: (
        UNet(),
        {"images": torch.randn(4, 3, 32, 32), "labels": torch.randint(4, (4, 32, 32))},
    ),
}
CONVOLUTIONAL = {"vit", "resnet", "unet"}


def build(name):
    torch.manual_seed(0)
    model, kwargs = BUILDERS[name]()
    return Case(model.train(), kwargs)
