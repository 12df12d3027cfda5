"""Device and precision selection."""

from dataclasses import dataclass

import torch

from sas.errors import SasError

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    precision: str

    @property
    def float_precision(self) -> str:
        """The precision of everything that torch computes. int8 applies to the backbone's frozen image tower only."""
        return "fp32" if self.precision == "int8" else self.precision

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.float_precision]

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, self.dtype, enabled=self.float_precision != "fp32")


def select_hardware(precision: str = "auto", device: torch.device | None = None) -> Hardware:
    """Resolve `precision` and `device`. `auto` selects bf16 only if it is native: emulation is slower than fp32."""
    device = device or torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    if precision == "fp16" and device.type == "cpu":
        raise SasError("precision=fp16 needs a GPU. On a CPU use auto, fp32 or bf16.")
    if precision == "int8" and device.type != "cpu":
        raise SasError(f"precision=int8 needs a CPU, but the device is {device.type}. Use precision=auto.")
    if precision != "auto":
        return Hardware(device, precision)
    if device.type == "cuda":
        has_native_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        capabilities = torch.cpu.get_capabilities()
        has_native_bf16 = device.type == "cpu" and bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))
    return Hardware(device, "bf16" if has_native_bf16 else "fp32")
