"""Choosing the device and the precision."""

import torch

from harness.errors import HarnessError

PRECISIONS = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def find_device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    kind, colon, index = name.partition(":")
    if name != "cpu" and (kind != "cuda" or (colon and not index.isdecimal())):
        raise HarnessError(f"--device must be auto, cpu, cuda or cuda:N, not {name!r}.")
    if kind == "cuda" and int(index or 0) >= torch.cuda.device_count():
        raise HarnessError(f"--device {name} is not available: torch sees {torch.cuda.device_count()} CUDA devices.")
    return torch.device(name)


def use_device(device: torch.device) -> None:
    if device.type == "cuda":
        if device.index is not None:
            torch.cuda.set_device(device)
        # Otherwise a run recorded as fp32 would convolve in TensorFloat-32.
        torch.backends.cudnn.allow_tf32 = False


def find_precision(name: str, device: torch.device) -> str:
    """What the recipe value `name` means on `device`."""
    if name != "auto":
        return name
    if device.type == "cuda":
        return "bf16" if torch.cuda.get_device_capability(device)[0] >= 8 else "fp16"
    # Emulated bfloat16 is slower than float32.
    return "bf16" if torch.cpu._is_avx512_bf16_supported() else "fp32"


def synchronise(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
