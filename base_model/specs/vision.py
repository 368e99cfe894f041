"""The vision tower as data, which is all that adapters know of it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

VISION_SERVED = ("qwen3_5", "qwen3_5_moe")  # the model types whose towers run
TOWER = "model.visual."
PATCHES = f"{TOWER}patch_embed.proj"  # a convolution whose windows do not overlap, so a GEMM
POSITIONS = f"{TOWER}pos_embed"
MERGER = f"{TOWER}merger"
CHANNELS = 3


@dataclass(frozen=True)
class VisionSpec:
    """The sizes of a vision transformer (ViT) and of its patch merger."""

    depth: int
    hidden: int
    intermediate: int
    heads: int
    activation: str
    rope_theta: float
    patch: int  # pixels along a patch's side
    merge: int  # patches along a token's side
    frames: int  # a patch is this deep in time, so an image is repeated
    positions: int  # learned, on a square
    outputs: int
    token: int  # the id that stands in the prompt for each of an image's tokens
    sections: tuple[int, ...]  # how many of the decoder's RoPE pairs rotate by time, by row and by column

    @property
    def blocks(self) -> list[str]:
        return [f"{TOWER}blocks.{n}" for n in range(self.depth)]

    @cached_property
    def linears(self) -> dict[str, tuple[int, int]]:
        """Each one's outputs and inputs. All have biases."""
        hidden, merged = self.hidden, self.hidden * self.merge**2
        shapes = {PATCHES: (hidden, CHANNELS * self.frames * self.patch**2)}
        for at in self.blocks:
            shapes[f"{at}.attn.qkv"], shapes[f"{at}.attn.proj"] = (3 * hidden, hidden), (hidden, hidden)
            shapes[f"{at}.mlp.linear_fc1"] = self.intermediate, hidden
            shapes[f"{at}.mlp.linear_fc2"] = hidden, self.intermediate
        return shapes | {f"{MERGER}.linear_fc1": (merged, merged), f"{MERGER}.linear_fc2": (self.outputs, merged)}

    @cached_property
    def norms(self) -> list[str]:
        return [*(f"{at}.norm{n}" for at in self.blocks for n in (1, 2)), f"{MERGER}.norm"]


def describe_vision(whole: Any) -> VisionSpec:
    """From transformers' config of the whole model."""
    tower = whole.vision_config
    return VisionSpec(
        depth=tower.depth,
        hidden=tower.hidden_size,
        intermediate=tower.intermediate_size,
        heads=tower.num_heads,
        activation=tower.hidden_act,
        rope_theta=tower.rope_parameters["rope_theta"],
        patch=tower.patch_size,
        merge=tower.spatial_merge_size,
        frames=tower.temporal_patch_size,
        positions=tower.num_position_embeddings,
        outputs=tower.out_hidden_size,
        token=whole.image_token_id,
        sections=tuple(whole.text_config.rope_parameters.get("mrope_section", (11, 11, 10))),
    )
