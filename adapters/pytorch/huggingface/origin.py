"""Records in a graph which model it is of, so that its plans can be exported without either."""

import json
import sys
from typing import Any

from torch import nn

from meshplan.adapters.pytorch.quantized.layers import packings, parameter_count
from meshplan.schemas.graph import Graph

_INCIDENTAL = ("_name_or_path", "transformers_version", "id2label", "label2id", "dtype")


def with_origin(graph: Graph, model: nn.Module, source: str | None = None) -> Graph:
    """The graph with its source and configuration. A loaded model knows its own source."""
    if graph.capture is None:
        return graph
    inner, config = _pretrained(model), {}
    if inner is not None:
        config = json.loads(inner.config.to_json_string(use_diff=False), parse_constant=str)
        config["architectures"] = [type(inner).__name__]
        if len(config.get("id2label") or ()) not in (0, 2):
            config["num_labels"] = len(config["id2label"])
        config = {key: value for key, value in config.items() if key not in _INCIDENTAL}
        source = source or (f"hf:{inner.name_or_path}" if inner.name_or_path else None)
    adapters = getattr(model, "peft_config", None)
    adapters = adapters.values() if isinstance(adapters, dict) else ()
    origin = {
        "source": source,
        "config": config,
        "lora": next((own.r for own in adapters if own.peft_type == "LORA"), None),
        "quantize": next((packing.scheme for packing in packings(model)), None),
        "parameters": parameter_count(model),
    }
    capture = graph.capture.model_copy(update=origin)
    return graph.model_copy(update={"capture": capture})


def _pretrained(model: nn.Module) -> Any:
    """The model itself or what peft wraps, if that is the transformers library's."""
    library = sys.modules.get("transformers.modeling_utils")
    inner = model.get_base_model() if hasattr(type(model), "get_base_model") else model  # type: ignore[operator]
    return inner if library and isinstance(inner, library.PreTrainedModel) else None
