"""All that the API process and the engine process share. Messages travel over a `Channel`."""

from typing import Literal, get_args

from msgspec import Struct

from loramux.app.common.sampling_params import SamplingParams
from loramux.base_model.specs.vision import Fit

PAGE_SIZE = 16  # tokens in a page of the KV cache
MEMORY_BYTES = 1 << 20  # of each memory of replies, which --speculate drafts from
MTP = "mtp"  # for --draft: the head in the base's own checkpoint
IMPOSSIBLE = -9999.0  # stands for a logprob of -inf, which JSON cannot carry

Device = Literal["cuda", "cpu"]
DType = Literal["bfloat16", "float16", "float32"]
Milestone = Literal["adapter_on_device", "started"]  # on a request's way through the queue
MemoryPart = Literal["weights", "kv_cache"]  # what sleep gives back: all that must be kept, and all that need not be
MEMORY_PARTS: tuple[MemoryPart, ...] = get_args(MemoryPart)


class EngineSettings(Struct, frozen=True, kw_only=True):
    """What the engine process starts with. A budget of None is taken from the memory that is free."""

    model_folder: str
    model_impl: Literal["auto", "native", "transformers"] = "auto"
    device: Device = "cpu"
    dtype: DType = "float32"
    quantize: Literal["fp8", "int8", "nf4", "nf4-single"] | None = None
    kv_dtype: Literal["auto", "fp8"] = "auto"
    lora_backend: Literal["auto", "triton", "flashinfer", "torch"] = "auto"
    adapter_memory: int | None = None
    kv_memory: int | None = None
    host_kv_memory: int | None = None  # for all ranks. The server puts its default here, so to the engine None is 0
    gpu_memory: int | None = None  # the most that each rank takes of its GPU
    sharers: int = 1  # replicas that divide the device's memory, this one included
    max_context: int | None = None
    max_running: int = 256
    max_step_tokens: int = 8192
    scalable: tuple[Literal["max_running", "max_step_tokens"], ...] = ()  # those that a small GPU lowers
    max_rank: int = 1024
    max_queue_wait: float = 60.0
    max_images: int = 32  # in a request. With 0, the vision tower is not loaded
    max_image_tokens: int | None = None  # a larger image is scaled down. None: as the model's processor says
    deterministic: bool = False
    float32_head: bool = False
    speculate: int = 0  # the most guesses for a sequence in a step
    draft: str | None = None  # MTP, or the folder of an EAGLE-3 head
    tensor_parallel: int = 1
    expert_parallel: bool = False
    data_parallel_attention: bool = False
    enable_return_routed_experts: bool = False

    @property
    def takes_images(self) -> bool:
        """If the model does. A tower's results, and attention within an image, depend on the step."""
        return self.max_images > 0 and not self.deterministic

    @property
    def max_decoding(self) -> int:
        """The most rows that decode in one step."""
        return min(self.max_running, self.max_step_tokens)


class HostAdapter(Struct, frozen=True, array_like=True):
    """A packed adapter in the host arena. Its bytes must stay until the engine has ended what names it."""

    key: str  # equal keys mean equal content
    offset: int
    size: int


class Grammar(Struct, frozen=True, array_like=True):
    """What a sequence's new tokens must spell."""

    kind: Literal["json_schema", "regex", "lark"]
    text: str
    tokenizer_file: str  # a tokenizer.json, which must stay until the sequence ends. Equal paths mean equal content
    eos_ids: tuple[int, ...]  # at least one. They end a complete text even if they are not among the stop tokens
    forces_tokens: bool = True  # False: text that it forces may be split in any way, and that tokenizer never encodes

    @property
    def name(self) -> str:
        return {"json_schema": "JSON schema", "regex": "regex", "lark": "grammar"}[self.kind]


class PlacedImage(Struct, frozen=True, array_like=True):
    """An image among a prompt's tokens."""

    start: int  # the position of its first token
    rows: int  # of tokens
    columns: int
    digest: bytes  # of Pixels that the engine has
    gap: int = 0  # other tokens after each of its rows
    two_way: bool = False  # its tokens see its later ones too, so no step may end among them

    @property
    def tokens(self) -> int:
        return self.rows * self.columns

    @property
    def end(self) -> int:
        """The position after its last token."""
        return self.start + self.tokens + (self.rows - 1) * self.gap

    def runs(self, start: int, end: int) -> list[tuple[int, range]]:
        """Its tokens between two positions, as runs with no gap: each one's position, and which tokens it has."""
        if end <= self.start or self.end <= start:
            return []
        length, runs = self.columns if self.gap else self.tokens, []
        for n, first in enumerate(range(self.start, self.end, length + self.gap)):
            if own := range(max(first, start) - first, min(first + length, end) - first):
                runs.append((first + own.start, range(n * length + own.start, n * length + own.stop)))
        return runs


class Pixels(Struct, tag=True):
    """Keep an image until ForgetPixels, which comes after every sequence that shows it has ended."""

    digest: bytes  # equal digests mean equal sizes and content
    values: memoryview  # [height, width, RGB]. The last field, so that it can be sent uncopied


class ForgetPixels(Struct, tag=True):
    digest: bytes


class Pooling(Struct, frozen=True, array_like=True):
    """Asks for the mean of a prompt's last hidden states from `start` to `end`, or for a head's scores of them.

    The request then has no new tokens and no logprobs.
    """

    start: int
    end: int
    score_head: bool = False  # gives each position's scores by the adapter's own head
    logits_of: tuple[int, ...] = ()  # gives these tokens' logits by the LM head, for a single position

    @property
    def scores(self) -> bool:
        return self.score_head or bool(self.logits_of)


class EngineRequest(Struct, tag=True, kw_only=True):
    """Start a prompt's choices. The engine ends each of them with exactly one Output whose `finish` is set."""

    id: int
    n: int = 1  # choices. Their ids count up from `id`, and their seeds from that of `sampling`
    group: int | None = None  # the id of the first Submit of the same HTTP request. None: its own
    tenant: str = ""
    priority: int = 0  # the lower runs sooner. It is the same for a whole group
    input_ids: list[int]
    sampling: SamplingParams
    vocab_size: int  # only ids below this are scored and sampled
    adapter: HostAdapter | None = None
    adapter_start: int = 0  # the first position that the adapter acts on
    cache_salt: str = ""
    grammar: Grammar | None = None
    pooling: Pooling | None = None
    images: list[PlacedImage] = []  # in order
    routed_from: int | None = None  # asks for the routed experts, from this position on
    traced: bool = False  # asks for its milestones
    memory: int | None = None  # the number of the memory that its replies go to, and are drafted from
    prediction: list[int] = []  # what its caller expects of the reply

    @property
    def ids(self) -> range:
        return range(self.id, self.id + self.n)


class Cancel(Struct, tag=True):
    """End a sequence early. Ignored if it has ended already."""

    id: int


class Pin(Struct, tag=True):
    """Load an adapter and keep it on the device until Unpin. Answered by an Output with this id."""

    id: int
    adapter: HostAdapter


class Unpin(Struct, tag=True):
    key: str


class Drop(Struct, tag=True):
    """Free an adapter's device memory as soon as nothing uses or pins it."""

    key: str


class FinishDora(Struct, tag=True):
    """Divide an adapter's magnitudes by its rows' norms, in the host arena. Answered by an Output with this id.

    That is "cancelled" if the weights are not on the device. The adapter must then be packed again.
    """

    id: int
    offset: int


class OpenMemory(Struct, tag=True):
    """Keep a new memory of replies, until ForgetMemory."""

    number: int


class ForgetMemory(Struct, tag=True):
    """Free a memory now. The requests that name it go on without one."""

    number: int


class Pause(Struct, tag=True):
    """Run no step until Resume, and let nothing time out of the queue. Answered by an Output with this id."""

    id: int


class Resume(Struct, tag=True):
    """Go on after a Pause."""


class ResetPrefixCache(Struct, tag=True):
    """Forget the cached pages, states and encoded images. Answered by an Output with this id."""

    id: int
    preempt: bool  # the running sequences give up theirs too


class Sleep(Struct, tag=True):
    """Give these parts of the device's memory back. Answered by an Output with this id.

    Until a Wake has restored all parts, it is as after a Pause. Sequences and pins stay, and prefixes are forgotten.
    """

    id: int
    parts: list[MemoryPart]


class Wake(Struct, tag=True):
    """Take these parts again. Answered by an Output with this id, which has a failure if it took none of them."""

    id: int
    parts: list[MemoryPart]


Control = Pause | Resume | ResetPrefixCache | Sleep | Wake  # carried out in order, while no step is in flight
Command = (
    EngineRequest
    | Cancel
    | Pin
    | Unpin
    | Drop
    | FinishDora
    | Pixels
    | ForgetPixels
    | OpenMemory
    | ForgetMemory
    | Control
)


class Failure(Struct, array_like=True):
    """A Problem, as it travels between processes."""

    code: str
    detail: str


class Logprob(Struct, array_like=True, omit_defaults=True):
    logprob: float
    top: list[tuple[int, float]] = []
    named: bytes = b""  # float32: the logprobs of the ids that the request named
    sampling_mask: bytes = b""  # int32: the ids that it was drawn from. Empty if they were too many
    sampling_logprob: float = 0.0  # its logprob among those


class Output(Struct, array_like=True, omit_defaults=True, gc=False):
    """What one step gave one sequence: a token, and one more for each right guess. One that stops it is the last."""

    id: int
    tokens: list[int] = []
    finish: Literal["stop", "length", "cancelled", "error"] | None = None  # a Pin that succeeds ends in "stop"
    cached_tokens: int = 0  # set on the first and the last Output
    scores: list[Logprob] | None = None  # one for each of `tokens`
    # One for each prompt token but the first. They come once for a Submit, in an Output of their own before all others.
    prompt_scores: list[Logprob] | None = None
    failure: Failure | None = None
    pooled: bytes | None = None  # on the last Output, in float32: [hidden], or [positions, scores]
    # Rows of `RoutedShape`, for the positions after those of the Output before, up to that of the last token but one.
    routed_experts: bytes | None = None
    milestone: tuple[Milestone, float] | None = None  # with its `time.monotonic`, in an Output of its own
    predicted: int = 0  # bit n is set if the step ran a draft token n, and the request's prediction had it


class HostKVLoad(Struct, frozen=True, array_like=True):
    """The prefix cache's host tier, in pages."""

    pages: int = 0
    used_pages: int = 0
    spilled_pages: int = 0  # since the start
    restored_pages: int = 0  # since the start


class Load(Struct, array_like=True):
    waiting: int = 0
    running: int = 0
    used_pages: int = 0  # held by sequences; pages that only the prefix cache keeps do not count
    adapter_bytes: int = 0
    preemptions: int = 0  # since the start
    steps: int = 0  # since the start
    draft_tokens: int = 0  # that took a row of a step, since the start
    lent_pages: int = 0  # of a shared pool: those whose memory pinned adapters, and those in use, have
    host_kv: HostKVLoad = HostKVLoad()


class MultimodalConfig(Struct, frozen=True):
    """How the model takes images."""

    token: int  # the id that stands for each of an image's tokens
    side: int  # pixels along a token's side
    least_pixels: int  # an image is scaled to between these, as `fit` says
    most_pixels: int
    resample: int  # Pillow's filter
    ceiling: int = 0  # that an adapter's own processor may raise `most_pixels` to
    fit: Fit = "area"
    marks: tuple[int, int] | None = None  # as `VisionSpec.marks`
    row_ends: tuple[str, str] | None = None  # as `ImageProcessor.row_ends`
    two_way: bool = False  # as `PlacedImage.two_way`


class RoutedShape(Struct, frozen=True):
    """One token's routed experts: `top` of them for each decoder layer, best first, and zeros for a dense layer."""

    layers: int
    top: int
    dtype: Literal["uint8", "uint16"]

    @property
    def row_bytes(self) -> int:
        return self.layers * self.top * (1 if self.dtype == "uint8" else 2)


class Ready(Struct, tag=True):
    """Sent once, when the weights are loaded and every kernel and graph is built."""

    max_context: int
    pages: int
    adapter_memory: int
    max_vocab_size: int  # the base's vocabulary and the spare columns for added tokens
    mm_config: MultimodalConfig | None = None  # None: it takes only text
    routed_shape: RoutedShape | None = None  # None: it keeps no routed experts
    scaled: dict[str, int] = {}  # the values that it runs with, of the settings that are `scalable`


class Failed(Struct, tag=True):
    """The engine cannot start or go on, and exits."""

    detail: str


class EngineOutputs(Struct, tag=True):
    """Sent after each step, and at least once a second while idle, so silence means a stuck engine."""

    outputs: list[Output]
    load: Load
    loaded: list[str] = []  # keys of adapters that reached the device
    evicted: list[str] = []


Event = Ready | Failed | EngineOutputs
