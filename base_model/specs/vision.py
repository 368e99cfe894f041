"""A vision tower as data: its sizes, and how its results enter the decoder. `models.towers` describes each type's."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Self

from loramux.base_model.specs.linear import LinearSpec
from loramux.base_model.specs.split import Split

# Our names for the modules that an image passes through, a projector's too, start with one of these.
TOWER = "model.visual.", "model.vision_tower.", "model.multi_modal_projector.", "model.embed_vision."
TABLES = "model.visual.pos_embed", "model.vision_tower.embeddings.position_embedding"  # those that are embeddings
CHANNELS = 3

# How an image is scaled to whole tokens: as little as keeps its area within bounds, to a fixed square, to as many
# tokens as a budget holds, or down to a longest edge.
Fit = Literal["area", "square", "budget", "edge"]


class TowerModule(NamedTuple):
    """One of a tower's modules that has weights, which is all that adapters know of it."""

    # A convolution's windows do not overlap, so it runs as a GEMM. A bare tensor is no module's `weight`.
    kind: Literal["linear", "convolution", "embedding", "norm", "bare"]
    shape: tuple[int, ...]  # of its weight, as it is stored
    has_bias: bool = False


@dataclass(frozen=True, eq=False)
class VisionSpec:
    """A vision transformer (ViT) and its projector."""

    model_type: str  # of the whole model
    depth: int
    hidden: int
    intermediate: int
    patch: int  # pixels along a patch's side
    merge: int  # patches along a token's side
    outputs: int  # the decoder's width
    token: int  # the id that stands in the prompt for each of an image's tokens
    frames: int = 1  # a patch is this deep in time, so an image is repeated
    marks: tuple[int, int] | None = None  # the ids that the processor puts before and after an image
    looked_up: int | None = None  # the id that a second embedding takes in place of `token`
    axes: tuple[int, ...] = ()  # with M-RoPE: whether each of the decoder's pairs turns by time, row or column
    deepstack: tuple[int, ...] = ()  # the blocks whose results are added after the first decoder layers, one each
    two_way: tuple[str, ...] = ()  # the types of decoder layer in which an image's tokens see its later ones too
    most_tokens: int | None = None  # of an image that is served exactly
    stated: Any = field(default=None, repr=False)  # transformers' config of the whole model

    @property
    def side(self) -> int:
        """Pixels along a token's side."""
        return self.patch * self.merge

    @property
    def patch_values(self) -> int:
        return CHANNELS * self.frames * self.patch**2

    def layer_flops(self, tokens: int) -> float:
        """What one token of an image of that many costs in one layer."""
        patches = self.merge**2
        return patches * 4.0 * self.hidden * (2 * self.hidden + self.intermediate + tokens * patches)

    def flops(self, tokens: int) -> float:
        """About what an image of that many tokens costs."""
        return self.depth * tokens * self.layer_flops(tokens)


@dataclass(frozen=True)
class DeepstackSpec:
    """Adds the result of one of `VisionSpec.deepstack` to the hidden state of images' tokens."""

    level: int
    levels: int

    def linear_specs(self) -> list[LinearSpec]:
        return []

    def shard(self, split: Split) -> Self:
        return self
