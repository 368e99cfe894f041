"""All the checks that apply to this device, by name. Importing this imports torch and Triton."""

from loramux.app.doctor.checks import (
    attention,
    drafting,
    elementwise,
    embedding_head,
    gdn,
    gemm,
    kv_copy,
    lora,
    mamba,
    mla,
    moe,
    sampling,
    two_way,
)
from loramux.app.doctor.checks.numerics import Checks

# The slowest to compile are first.
MODULES = (
    lora,
    mla,
    gdn,
    mamba,
    moe,
    drafting,
    attention,
    two_way,
    gemm,
    embedding_head,
    elementwise,
    kv_copy,
    sampling,
)
CHECKS: Checks = {name: check for module in MODULES for name, check in module.CHECKS.items()}
FLASHINFER_CHECKS: Checks = attention.FLASHINFER_CHECKS
