"""An adapter's folder, read in the test's own process as the packer reads it."""

import torch

from loramux.lora.peft.reader import build_adapter
from loramux.lora.peft.saved import open_adapter


def read_adapter(folder, checkpoint, max_rank=1024):
    saved = open_adapter(folder, checkpoint, max_rank)
    saved.check_values(torch.float32)
    return build_adapter(saved, checkpoint)
