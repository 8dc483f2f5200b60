"""Small models as users fine-tune them: saved, loaded through bitsandbytes, and given to peft."""

import peft
import torch
import transformers as hf

SIZES = {
    "vocab_size": 512,
    "hidden_size": 128,
    "intermediate_size": 384,
    "num_attention_heads": 4,
    "num_hidden_layers": 2,
    "use_cache": False,
}


def saved(folder, kind="llama", **changes):
    torch.manual_seed(0)
    config = hf.AutoConfig.for_model(kind, **SIZES | changes)
    hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    return folder


def four_bits(dtype=torch.bfloat16, **changes):
    usual = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
    return hf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_compute_dtype=dtype, **usual | changes)


def eight_bits():
    return hf.BitsAndBytesConfig(load_in_8bit=True)


def tuned(folder, quantization=None, dtype=torch.bfloat16, prepares=False, **lora):
    torch.manual_seed(0)
    how = {"quantization_config": quantization, "device_map": "cpu"} if quantization else {}
    model = hf.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, **how)
    if prepares:
        model = peft.prepare_model_for_kbit_training(model)
    usual = {"r": 4, "target_modules": "all-linear", "init_lora_weights": False}
    config = peft.LoraConfig(task_type="CAUSAL_LM", lora_alpha=8, **usual | lora)
    return peft.get_peft_model(model, config).train()


def batch(rows=2, length=32):
    tokens = torch.randint(512, (rows, length), generator=torch.Generator().manual_seed(length))
    return {"input_ids": tokens, "labels": tokens.clone()}
