"""The tokens and pixels that a chat's images become, against each model's processor in transformers."""

import random
from contextlib import closing

import numpy as np
import openai
import pytest
import torch
import transformers
from msgspec.structs import replace
from PIL import ExifTags, Image
from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size
from transformers.models.pixtral.image_processing_pil_pixtral import get_resize_output_image_size

from loramux.app.api.serving.image_files import token_grid
from loramux.app.api.serving.images import Images
from loramux.app.common.errors import Problem
from loramux.app.common.messages import EngineSettings, MultimodalConfig, PlacedImage
from loramux.app.tokenizer.image_processor import read_image_scaling, with_scaling
from loramux.app.tokenizer.model_tokenizer import Chat, ModelTokenizer
from tests.support.engine.harness import Harness
from tests.support.engine.scored_runs import TOLERANCE
from tests.support.models.images import LIMITS, data_url, picture, saved
from tests.support.models.towers import (
    IMAGE,
    MARKS,
    MODELS,
    SPECIAL,
    image_processor,
    make_tower_model,
    tower_config,
    tower_kinds,
)
from tests.support.server.serving import ADMIN_KEY, serve


def test_grids_of_random_sizes():
    sizes = random.Random(0)
    gemma = MultimodalConfig(0, 48, 0, 280 * 48**2, 3, fit="budget")
    pixtral = MultimodalConfig(0, 28, 0, 1540**2, 3, fit="edge")
    for _ in range(500):
        height, width = (int(2 ** sizes.uniform(4, 11.6)) for _ in range(2))
        expected = get_aspect_ratio_preserving_size(height, width, 16, 280 * 9, 3)
        assert tuple(48 * n for n in token_grid(height, width, gemma)) == expected
        expected = get_resize_output_image_size(np.empty((height, width, 0)), 1540, 28, "channels_last")
        assert tuple(28 * n for n in token_grid(height, width, pixtral)) == expected


@pytest.mark.parametrize("gap", [0, 1])
def test_an_images_runs_cover_its_tokens_between_any_two_positions(gap):
    image = PlacedImage(5, 3, 4, b"", gap)
    places = {5 + token + token // 4 * gap: token for token in range(12)}
    for start in range(22):
        for end in range(start + 1, 23):
            found = {first + n: token for first, tokens in image.runs(start, end) for n, token in enumerate(tokens)}
            assert found == {place: token for place, token in places.items() if start <= place < end}


def processor_of(model, name):
    own = {"extra_special_tokens": {key: MARKS[key] for key in ("boi_token", "image_token", "eoi_token")}}
    own["extra_special_tokens"] |= dict.fromkeys(("audio_token", "boa_token", "eoa_token"), MARKS["break_token"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(model, pad_token="</s>", **own)
    parts = {"image_processor": image_processor(tower_config(name)), "tokenizer": tokenizer}
    parts["chat_template"] = tokenizer.chat_template
    if name == "gemma3":
        return transformers.Gemma3Processor(**parts, image_seq_length=36)
    if name == "qwen2_5_vl":
        return transformers.Qwen2_5_VLProcessor(**parts, video_processor=transformers.Qwen2VLVideoProcessor())
    if name.startswith("qwen3"):
        return transformers.Qwen3VLProcessor(**parts, video_processor=transformers.Qwen3VLVideoProcessor())
    if name in ("ministral", "mistral small"):
        return transformers.PixtralProcessor(
            **parts, patch_size=4, spatial_merge_size=2, image_token=MARKS["image_token"]
        )
    if name == "gemma4 12B":
        others = transformers.Gemma4UnifiedAudioFeatureExtractor(), transformers.Gemma4UnifiedVideoProcessor()
        return transformers.Gemma4UnifiedProcessor(feature_extractor=others[0], video_processor=others[1], **parts)
    others = transformers.Gemma4AudioFeatureExtractor(), transformers.Gemma4VideoProcessor()
    return transformers.Gemma4Processor(feature_extractor=others[0], video_processor=others[1], **parts)


def messages_with(*parts):
    content = [
        {"type": "image_url", "image_url": {"url": x}} if x[:5] == "data:" else {"type": "text", "text": x}
        for x in parts
    ]
    return [{"role": "user", "content": content}]


def turned_photo():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return data_url(saved(picture(90, 30), "JPEG", exif=exif))


PARTS = turned_photo(), "and\n", data_url(saved(picture(21, 17))), "Which is brighter?"


@pytest.mark.parametrize(
    "name", ["gemma3", *(pytest.param(x, marks=pytest.mark.soak) for x in ("gemma4 31B", "ministral"))]
)
def test_the_prompt_is_the_processors(tmp_path, name):
    model = make_tower_model(tmp_path, name)
    engine = EngineSettings(model_folder=str(model), kv_memory=1 << 20, adapter_memory=1 << 20)
    images, tokenizer = Images(replace(LIMITS, engine=engine), None), ModelTokenizer(model)
    images.mm_config = Harness(engine).engine.ready().mm_config

    def ids_of(*parts):
        urls = {str(n): part for n, part in enumerate(parts) if part.startswith("data:")}
        chat = images.prepare(Chat(messages_with(*parts), images=urls), tokenizer)
        return images.place(chat, tokenizer.encode(tokenizer.render(chat), 512, False), tokenizer, 512).ids

    [expected] = processor_of(model, name).apply_chat_template(messages_with(*PARTS), tokenize=True, return_dict=True)[
        "input_ids"
    ]
    assert ids_of(*PARTS) == list(map(int, expected))
    for spelt in {MARKS["image_token"], MARKS["boi_token" if name == "gemma3" else "image_token"]}:
        with pytest.raises(Problem, match="The text holds"):
            ids_of(spelt, PARTS[0])


def test_an_adapter_may_raise_gemma_4s_budget(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gemma4"}')
    (tmp_path / "preprocessor_config.json").write_text('{"max_soft_tokens": 280}')
    scaling = read_image_scaling({"processor_config.json": b'{"image_processor": {"max_soft_tokens": 1120}}'}, tmp_path)
    server = MultimodalConfig(0, 48, 0, 280 * 48**2, 3, ceiling=1000 * 48**2, fit="budget")
    assert scaling.most_pixels == 1120 * 48**2 and with_scaling(server, scaling).most_pixels == server.ceiling
    with pytest.raises(ValueError, match="patch_size must be the base's"):
        read_image_scaling({"preprocessor_config.json": b'{"patch_size": 14}'}, tmp_path)


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=pytest.mark.soak if x == "gemma3" else pytest.mark.families) for x in MODELS]
)
def test_over_http(tmp_path, name):
    """The adapter changes only the tower, with DoRA, which the packer reads the tower's weights for."""
    model, kind = make_tower_model(tmp_path / "model", name), tower_kinds(name)["tower only"]
    oracle, messages = kind.oracle(model, folder := kind.write(model, tmp_path / "a")), messages_with(*PARTS)
    banned = {str(id): -100 for id in SPECIAL}
    with serve(model) as server, closing(openai.OpenAI(base_url=f"{server.url}/v1", api_key=ADMIN_KEY)) as client:
        server.add("a", folder)
        options = {"temperature": 0, "max_tokens": 1, "logprobs": True, "logit_bias": banned}
        reply = client.chat.completions.create(model="a", messages=messages, **options)
    inputs = processor_of(model, name).apply_chat_template(
        messages, tokenize=True, return_dict=True, return_tensors="pt"
    )
    with torch.no_grad():
        expected = oracle(**inputs).logits[0, -1].log_softmax(0)[: SPECIAL.start].max()
    assert reply.usage.prompt_tokens == inputs["input_ids"].shape[1] and IMAGE in inputs["input_ids"]
    assert reply.choices[0].logprobs.content[0].logprob == pytest.approx(float(expected), abs=TOLERANCE)
