"""A tiny Qwen3.5 with its vision tower, and transformers' processor and model as the oracle for images."""

import base64
import io
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from transformers import AutoConfig, AutoModelForImageTextToText, Qwen2VLImageProcessorPil

from loramux.app.api.serving.image_files import decode_image, open_image
from loramux.app.api.serving.images import placed_image
from loramux.app.common.settings import Settings
from tests.support.adapters.kinds import Kind
from tests.support.engine.harness import Harness
from tests.support.models.experts import edit_weights
from tests.support.models.hybrids import TARGETS, hybrid_config, remember
from tests.support.models.tiny import VOCAB, make_tokenizer, shake_vectors

MARKS = "<|vision_start|>", "<|image_pad|>", "<|vision_end|>"
START, IMAGE, END, BREAK = range(VOCAB, VOCAB + 4)  # only Mistral's prompts have the last, after each row
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ part.text if part.type == 'text' else '" + "".join(MARKS) + "' }}{% endfor %}"
    "{% endif %}{% endfor %}[assistant]"
)
VISION = {"depth": 2, "hidden_size": 48, "intermediate_size": 72, "num_heads": 2, "patch_size": 4}
IN_TOWER = ["qkv", "attn.proj", "linear_fc1", "linear_fc2"]
LIMITS = Settings(engine=None, model="", served_model_name="")


def make_seeing(folder, dtype=torch.float32, vision=VISION, most_tokens=64, **text):
    text = hybrid_config(vocab_size=VOCAB + len(MARKS), **text)
    vision = vision | {"out_hidden_size": text.hidden_size, "initializer_range": vision["hidden_size"] ** -0.5}
    ids = {"vision_start_token_id": START, "image_token_id": IMAGE, "vision_end_token_id": END}
    config = AutoConfig.for_model(
        text.model_type.removesuffix("_text"), text_config=text.to_dict(), vision_config=vision, **ids
    )
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config)
    shake_vectors(model)
    torch.nn.init.normal_(model.model.visual.pos_embed.weight, 0, 0.5)
    model.to(dtype).save_pretrained(folder)
    tokenizer, area = make_tokenizer(), (2 * vision["patch_size"]) ** 2
    tokenizer.add_special_tokens({"extra_special_tokens": list(MARKS)})
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    size = {"shortest_edge": 2 * area, "longest_edge": most_tokens * area}
    Qwen2VLImageProcessorPil(size=size, patch_size=vision["patch_size"]).save_pretrained(folder)
    return edit_weights(folder, remember)


def picture(width, height, seed=0):
    """Blotches under a little noise."""
    random = np.random.default_rng(seed)
    blotches = Image.fromarray(random.integers(0, 224, (5, 6, 3), np.uint8)).resize((width, height))
    return Image.fromarray(np.asarray(blotches) + random.integers(0, 32, (height, width, 3), np.uint8))


def saved(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def data_url(content):
    return f"data:image/png;base64,{base64.b64encode(content).decode()}"


def pictures_for(ids, side):
    """A wide one, a tall one and a speck. The first id chooses the second of them, and the others stay."""
    return [picture(int(9.3 * side), int(4.2 * side)), picture(3 * side, 7 * side, ids[0]), picture(3, 2)]


class SeeingHarness(Harness):
    """Puts `pictures_for` each prompt into it, the last two side by side."""

    banned = (IMAGE,)  # from the text and from the reply

    def request(self, input_ids, adapter=None, *, seed_of_pictures=None, **options):
        mm_config, text = self.engine.ready().mm_config, [id for id in input_ids if id not in self.banned]
        ids, images, third = [], [], len(text) // 3
        pictures = pictures_for(text if seed_of_pictures is None else [seed_of_pictures], mm_config.side)
        for before, image in zip((text[:third], text[third : 2 * third], []), pictures, strict=True):
            pixels, rows, columns = decode_image(open_image("", data_url(saved(image)), mm_config, LIMITS), "")
            self.engine.handle(pixels)
            images.append(placed_image(len(ids) + len(before) + 1, rows, columns, pixels.digest, mm_config))
            ids += [*before, START, *([IMAGE] * columns + [BREAK] * images[-1].gap) * rows, END]
        bias = dict.fromkeys(self.banned, -100)
        return super().request(ids + text[2 * third :], adapter, images=images, logit_bias=bias, **options)


@dataclass(frozen=True)
class Whole(Kind):
    """Trained on the model with its tower. Unless it is given pixels, its oracle sees what `SeeingHarness` shows."""

    def base(self, model_folder, dtype, device):
        model = AutoModelForImageTextToText.from_pretrained(model_folder, dtype=dtype, device_map=device)
        processor = Qwen2VLImageProcessorPil.from_pretrained(model_folder)

        def show(_, args, kwargs):
            ids = kwargs["input_ids"]
            if kwargs.get("pixel_values") is not None or IMAGE not in ids:
                return None
            pictures = pictures_for(ids[0].tolist(), 2 * processor.patch_size)
            images = processor(pictures, input_data_format="channels_last", return_tensors="pt").to(device)
            return args, kwargs | dict(images) | {"mm_token_type_ids": (ids == IMAGE).int()}

        model.model.register_forward_pre_hook(show, with_kwargs=True)
        return model


KINDS = {
    "plain": Whole({"target_modules": [*TARGETS, *IN_TOWER], "rank_pattern": {"attn.qkv": 3}}),
    "tower only": Whole({"target_modules": ["proj", "linear_fc2"], "lora_bias": True, "use_rslora": True}),
    "dora": Whole({"target_modules": ["proj", "qkv", "q_proj"], "use_dora": True, "bias": "lora_only"}),
    "whole": Whole({"target_modules": ["pos_embed", "embed_tokens"], "modules_to_save": ["merger", "norm1"]}),
}
