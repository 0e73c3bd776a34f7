"""Counter-based random bits. Each is a hash of a key and a position, so any thread can draw it, or draw it again."""

import torch
from torch import Tensor

MIXING = ((16, 0x21F0AAAD), (15, 0x735A2D97), (15, 1))  # shifts and factors, from Chris Wellons's hash prospector


def hashed_int16(like: Tensor, key: Tensor) -> Tensor:
    """Return uniform 16-bit integers in the shape of ``like``. ``key`` holds two 32-bit integers."""
    words = torch.arange((like.numel() + 1) // 2, dtype=torch.int32, device=like.device).mul_(key[0] | 1).add_(key[1])
    for shift, factor in MIXING:
        words.bitwise_xor_((words >> shift).bitwise_and_(2 ** (32 - shift) - 1)).mul_(factor)
    return words.view(torch.int16)[: like.numel()].view(like.shape)
