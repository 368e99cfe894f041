"""All the checks that apply to this device, by name. Importing this imports torch and Triton."""

from loramux.app.doctor.checks import attention, elementwise, embedding_head, gdn, gemm, lora, mla, moe, sampling
from loramux.app.doctor.checks.numerics import Checks

MODULES = lora, mla, gdn, moe, attention, gemm, embedding_head, elementwise, sampling  # the slowest to compile first
CHECKS: Checks = {name: check for module in MODULES for name, check in module.CHECKS.items()}
FLASHINFER_CHECKS: Checks = attention.FLASHINFER_CHECKS | sampling.FLASHINFER_CHECKS
