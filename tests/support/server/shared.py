"""The keys and adapters of the server that tests share, which is the `server` fixture."""

from peft import LoraConfig, get_peft_model

from tests.support.models.tiny import PROJECTIONS, VOCAB, load_oracle, make_tokenizer, perturb

API_KEY = "test-api-key"
KEYS = {
    "acme": 'role = "admin"\nprefixes = ["acme/"]\nroots = ["{root}/fallback/acme", "hf://acme"]',
    "acme-app": 'prefixes = ["acme/"]\ntenant = "acme"',
    "globex": 'role = "admin"\nprefixes = ["shared-", "globex/"]',
    "prometheus": 'role = "metrics"',
    "one-request": 'role = "admin"\nprefixes = []\nrequests_per_minute = 1',
    "one-token": "prefixes = []\ntokens_per_minute = 1",
    "two-sequences": "prefixes = []\nmax_sequences = 2",
    "urgent": "prefixes = []\nhighest_priority = -5",
    "patient": "prefixes = []\nhighest_priority = 3",
}
SECOND_EOS = 40
INVOCATION = "<go>"
OWN_TEMPLATE = "{% for m in messages %}<|turn|>{{ m.content }}{% endfor %}<|turn|>"


def key_of(name):
    return f"the-key-of-{name}"


def make_adapter_with_tokens(model_folder, folder):
    """Adds <|turn|>, <|end|> (its EOS) and the word purr, and has a template of its own."""
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(["<|turn|>"])
    tokenizer.add_special_tokens({"eos_token": "<|end|>"})
    tokenizer.add_tokens(["purr"])
    tokenizer.chat_template = OWN_TEMPLATE
    model = load_oracle(model_folder)
    model.resize_token_embeddings(VOCAB + 3, mean_resizing=False)
    config = LoraConfig(target_modules=PROJECTIONS, modules_to_save=["embed_tokens", "lm_head"], task_type="CAUSAL_LM")
    model = get_peft_model(model, config)
    perturb(model, 5)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
