"""A language model's shape, from its Hugging Face configuration, for frameworks that build it.

Only the families are read whose every layer both this record and those frameworks can express.
"""

from typing import Annotated, Literal

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, ValidationError

from meshplan.schemas.graph import Capture

Size = Annotated[int, Field(ge=1, le=2**31)]
Family = Literal[
    "llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe", "deepseek_v3", "gpt2"
]  # fmt: skip
_GELUS = ("gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh")


def _any_of(*names: str) -> AliasChoices:
    return AliasChoices(*names)


class _Read(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False, defer_build=True)


class Rope(_Read):
    """Rotary embeddings. `llama3` and `yarn` are two ways to stretch them."""

    rope_type: Literal["default", "llama3", "yarn"] = "default"
    rope_theta: float = 10000.0
    factor: float = 1.0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    original_max_position_embeddings: Size = 8192
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    mscale: float = 1.0
    mscale_all_dim: float = 0.0


class Shape(_Read):
    """The fields have the names that Llama's and DeepSeek's configurations give them."""

    model_type: Family
    vocab_size: Size
    hidden_size: Size = Field(validation_alias=_any_of("hidden_size", "n_embd"))
    layers: Size = Field(validation_alias=_any_of("num_hidden_layers", "n_layer"))
    heads: Size = Field(validation_alias=_any_of("num_attention_heads", "n_head"))
    positions: Size = Field(validation_alias=_any_of("max_position_embeddings", "n_positions"))
    epsilon: float = Field(validation_alias=_any_of("rms_norm_eps", "layer_norm_epsilon"))
    activation: str = Field(validation_alias=_any_of("hidden_act", "activation_function"))
    intermediate_size: Size | None = Field(
        None, validation_alias=_any_of("intermediate_size", "n_inner")
    )
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    tie_word_embeddings: bool = False
    attention_bias: Literal[False] = False
    mlp_bias: Literal[False] = False
    attention_dropout: float = Field(0, validation_alias=_any_of("attention_dropout", "attn_pdrop"))
    resid_pdrop: float = 0
    sliding_window: Size | None = None
    rope: Rope = Field(Rope(), validation_alias="rope_parameters")

    experts: Size | None = Field(
        None, validation_alias=_any_of("n_routed_experts", "num_local_experts", "num_experts")
    )
    num_experts_per_tok: Size = 1
    moe_intermediate_size: Size | None = None
    norm_topk_prob: bool = True
    decoder_sparse_step: Literal[1] = 1
    mlp_only_layers: tuple[()] | None = ()
    first_k_dense_replace: Annotated[int, Field(ge=0)] = 0
    n_shared_experts: Annotated[int, Field(ge=0)] = 0
    n_group: Size = 1
    topk_group: Size = 1
    routed_scaling_factor: float = 1.0

    q_lora_rank: Size | None = None
    kv_lora_rank: Size | None = None
    qk_nope_head_dim: Size | None = None
    qk_rope_head_dim: Size | None = None
    v_head_dim: Size | None = None

    @property
    def key_heads(self) -> int:
        return self.num_key_value_heads or self.heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.heads

    @property
    def mlp_size(self) -> int:
        return self.intermediate_size or 4 * self.hidden_size

    @property
    def expert_size(self) -> int:
        return self.moe_intermediate_size or self.mlp_size

    @property
    def has_qk_norm(self) -> bool:
        return self.model_type in ("qwen3", "qwen3_moe")

    @property
    def has_latent_attention(self) -> bool:
        return self.model_type == "deepseek_v3"

    def window(self, seq: int) -> int | None:
        """Attention's window, if a sequence is longer."""
        return self.sliding_window if (self.sliding_window or seq) < seq else None


def is_causal_lm(capture: Capture) -> bool:
    return architecture_of(capture).endswith(("ForCausalLM", "LMHeadModel"))


def architecture_of(capture: Capture) -> str:
    """The name of the model's class, if that can stand in code; else empty."""
    match capture.config.get("architectures"):
        case [str(name), *_] if name.isascii() and name.isidentifier() and name[0].isupper():
            return name
    return ""


def shape_of(capture: Capture) -> Shape | None:
    """None for any other family, and for one with a setting that a shape cannot hold."""
    try:
        shape = Shape.model_validate(capture.config)
    except ValidationError:
        return None
    activations = _GELUS if shape.model_type == "gpt2" else ("silu",)
    has_some_windows = shape.sliding_window and shape.model_type in ("qwen2", "qwen3")
    is_plain = shape.activation in activations and not has_some_windows
    return shape if is_plain and is_causal_lm(capture) else None
