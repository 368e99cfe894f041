"""All the checks that apply to this device, by name. Importing this imports torch and Triton."""

from loramux.app.doctor.checks import attention, elementwise, gdn, gemm, lora, mla, moe, sampling
from loramux.app.doctor.checks.numerics import Checks

CHECKS: Checks = {
    name: check
    for module in (lora, mla, gdn, moe, attention, gemm, elementwise, sampling)  # the slowest to compile first
    for name, check in module.CHECKS.items()
}
FLASHINFER_CHECKS: Checks = attention.FLASHINFER_CHECKS | sampling.FLASHINFER_CHECKS
