"""Tiny models and adapters, written by transformers and PEFT, and those libraries as the oracle."""

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    LlamaConfig,
    LlamaForCausalLM,
    PreTrainedTokenizerFast,
)

PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
BOS, EOS, VOCAB = 0, 1, 258
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)


def make_tokenizer():
    """One token for each byte, so characters outside ASCII span tokens."""
    pieces = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({piece: n for n, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    )


TINY = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 176,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
}


@torch.no_grad()
def shake_vectors(model):
    """Norms and biases start out neutral, which would hide faults."""
    for weight in model.parameters():
        if weight.ndim == 1:
            weight.add_(torch.randn_like(weight) * 0.1)


def make_model(folder, seed=0, dtype=torch.float32, **overrides):
    settings = TINY | overrides
    torch.manual_seed(seed)
    model = LlamaForCausalLM(LlamaConfig(initializer_range=settings["hidden_size"] ** -0.5, **settings))
    shake_vectors(model)
    model.to(dtype).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder


def perturb(model, seed):
    """Stand in for training: move every trainable tensor far enough to show in the logprobs."""
    torch.manual_seed(seed)
    with torch.no_grad():
        for weight in model.parameters():
            if weight.requires_grad:
                weight.add_(torch.randn_like(weight) * (0.1 if weight.ndim == 1 else 0.3 * weight.shape[-1] ** -0.5))


def make_adapter(model_folder, folder, seed=0, **config):
    config = {"r": 8, "target_modules": PROJECTIONS, "task_type": "CAUSAL_LM"} | config
    config.setdefault("lora_alpha", 2 * config["r"])
    torch.manual_seed(seed)
    model = get_peft_model(load_oracle(model_folder), LoraConfig(**config))
    perturb(model, seed)
    model.save_pretrained(folder)
    return folder


def generating_class(config):
    """Some multimodal types have no class that is listed as a causal model."""
    return AutoModelForCausalLM if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING else AutoModelForImageTextToText


def load_oracle(model_folder, adapter_folder=None):
    model = AutoModelForCausalLM.from_pretrained(model_folder, dtype=torch.float32)
    return (PeftModel.from_pretrained(model, adapter_folder) if adapter_folder else model).eval()


@torch.no_grad()
def oracle_logprobs(oracle, ids):
    """[len(ids), vocab]: row n is the distribution of the token after ids[n]."""
    return oracle(input_ids=torch.tensor([ids], device=oracle.device)).logits[0].float().log_softmax(-1).cpu()
