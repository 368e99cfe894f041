"""The models that the race can write."""

from benchmarks.race.shapes.deepseek import DEEPSEEK_V2_LITE
from benchmarks.race.shapes.gemma4 import GEMMA4_26B, GEMMA4_E4B
from benchmarks.race.shapes.gpt_oss import GPT_OSS_20B
from benchmarks.race.shapes.llama import LLAMA_3B, LLAMA_8B
from benchmarks.race.shapes.qwen3 import QWEN3_8B, QWEN3_30B
from benchmarks.race.shapes.qwen3_5 import QWEN3_5_9B

SHAPES = {
    "llama-8b": LLAMA_8B,
    "llama-3b": LLAMA_3B,
    "qwen3-8b": QWEN3_8B,
    "qwen3-30b": QWEN3_30B,
    "deepseek-v2-lite": DEEPSEEK_V2_LITE,
    "qwen3.5-9b": QWEN3_5_9B,
    "gpt-oss-20b": GPT_OSS_20B,
    "gemma4-e4b": GEMMA4_E4B,
    "gemma4-26b": GEMMA4_26B,
}
