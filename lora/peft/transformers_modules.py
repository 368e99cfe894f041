"""An adapter's modules on a model that transformers runs, whose paths differ from type to type."""

from loramux.base_model.specs.linear import HEAD
from loramux.base_model.transformers_backend.spec import TransformersSpec
from loramux.lora.adapter import AdapterRejected, quote
from loramux.lora.peft.keys import SavedModule


def by_our_names(modules: dict[str, SavedModule], spec: TransformersSpec) -> dict[str, SavedModule]:
    """Refuses a change to any module that keeps transformers' own weights, which all of a batch's requests share."""
    renamed: dict[str, SavedModule] = {}
    for given, module in modules.items():
        name = given if given == HEAD else spec.names.of(given).removesuffix(".weight")
        if name in spec.fixed:
            raise AdapterRejected(
                f"The adapter changes {quote(module.path)}. On a model that runs through transformers, adapters can "
                "change only linear layers, experts, the tokens' embedding and the head. Train it without that module "
                'and with bias="none" or "lora_only", or merge it with merge_and_unload() and serve the result as a '
                "base."
            )
        if renamed.setdefault(name, module) is not module:
            raise AdapterRejected(
                f"The file holds both {quote(renamed[name].path)} and {quote(module.path)}, which are one module. "
                "Save each adapter by itself, with PeftModel.save_pretrained."
            )
    return renamed


def refuse_added_tokens(added: int, spec: TransformersSpec) -> None:
    if added > 0 and spec.token_tables:
        raise AdapterRejected(
            f"The adapter adds {added} tokens, for which the base's {spec.token_tables[0]} has no rows. "
            "Train it on tokens that the base has, such as its unused ones."
        )
