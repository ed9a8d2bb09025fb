import torch
from torch import Tensor


def dropout(x: Tensor, rate: float, generator: torch.Generator | None) -> Tensor:
    """Several times as fast as torch's on a CPU: each random number decides four elements."""
    if not rate:
        return x
    bits = torch.empty(-(-x.numel() // 4), dtype=torch.int64, device=x.device)
    draws = bits.random_(-(2**63), None, generator=generator).view(torch.int16)[: x.numel()]
    dropped = round(rate * 2**16)
    kept = draws.view(x.shape).to(torch.float32).ge_(dropped - 2**15)
    return x * kept.mul_(2**16 / (2**16 - dropped)).to(x.dtype)
