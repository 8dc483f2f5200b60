"""The models of the race at three sizes, each with a batch, and with its loss as its output."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
import transformers as hf
from torch import Tensor, nn

Size = Literal["tiny", "small", "full"]
MODELS = ("llama", "gpt2", "bert", "vit")
CLASSES, PATCH = 1000, 16


@dataclass(frozen=True)
class Shape:
    layers: int
    width: int
    inner: int
    heads: int
    words: int
    rows: int
    length: int
    """Tokens in a row, or an image's side."""


SHAPES: dict[Size, dict[str, Shape]] = {
    "tiny": dict.fromkeys(MODELS, Shape(1, 32, 128, 4, 64, 2, 32))
    | {"vit": Shape(1, 32, 128, 4, 0, 16, 96)},
    "small": {
        "llama": Shape(6, 256, 896, 8, 4096, 4, 256),
        "gpt2": Shape(6, 256, 1024, 4, 4096, 8, 128),
        "bert": Shape(6, 256, 1024, 4, 4096, 8, 128),
        "vit": Shape(6, 256, 1024, 4, 0, 16, 128),
    },
    # Llama-3.2-1B, and the base sizes of the others.
    "full": {
        "llama": Shape(16, 2048, 8192, 32, 128_256, 2, 2048),
        "gpt2": Shape(12, 768, 3072, 12, 50_257, 8, 1024),
        "bert": Shape(12, 768, 3072, 12, 30_522, 32, 512),
        "vit": Shape(12, 768, 3072, 12, 0, 128, 224),
    },
}


class Loss(nn.Module):
    """Returns only the loss, so that no side holds logits that the loop does not read."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: Tensor, labels: Tensor) -> Tensor:
        return self.model(inputs, labels=labels).loss


class LigerLoss(Loss):
    """A causal language model with Liger's fused head and loss."""

    def __init__(self, model: nn.Module) -> None:
        from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

        super().__init__(model)
        self.loss = LigerFusedLinearCrossEntropyLoss()

    def forward(self, inputs: Tensor, labels: Tensor) -> Tensor:
        hidden = self.model.base_model(inputs).last_hidden_state
        following = nn.functional.pad(labels[:, 1:], (0, 1), value=-100)
        return self.loss(self.model.lm_head.weight, hidden.flatten(0, 1), following.flatten())


def build(name: str, shape: Shape) -> tuple[Loss, tuple[Tensor, Tensor]]:
    """With the architecture's own dropout."""
    torch.manual_seed(0)
    sizes: dict[str, Any] = {
        "num_hidden_layers": shape.layers,
        "hidden_size": shape.width,
        "num_attention_heads": shape.heads,
        "n_inner" if name == "gpt2" else "intermediate_size": shape.inner,
    }
    if name == "vit":
        config = hf.ViTConfig(**sizes, image_size=shape.length, num_labels=CLASSES)
        images = torch.randn(shape.rows, 3, shape.length, shape.length)
        labels = torch.randint(CLASSES, (shape.rows,))
        return Loss(hf.ViTForImageClassification(config)).train(), (images, labels)
    sizes |= {"vocab_size": shape.words, "max_position_embeddings": shape.length}
    if name == "llama":
        sizes |= {"num_key_value_heads": shape.heads // 4}
    config = hf.AutoConfig.for_model(name, **sizes, use_cache=False, bos_token_id=0, eos_token_id=0)
    head = hf.AutoModelForMaskedLM if name == "bert" else hf.AutoModelForCausalLM
    tokens = torch.randint(shape.words, (shape.rows, shape.length))
    model = head.from_config(config)
    if name == "gpt2":  # or the library logs a warning, at which Dynamo cuts the peers' graph
        model.loss_type = "ForCausalLM"
    return Loss(model).train(), (tokens, tokens.clone())
