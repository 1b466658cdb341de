"""Statistics of tensors on an accelerator, computed there."""

import torch


def widest(tensor: torch.Tensor) -> torch.dtype:
    return torch.float32 if tensor.device.type == "mps" else torch.float64


def row_statistics(rows: torch.Tensor) -> torch.Tensor:
    """Norm, min, max, mean, std and non-finite count of each row. Nothing here waits for the device."""
    wide = widest(rows)
    if rows.dtype not in (torch.float32, torch.float64):
        rows = rows.float()
    low, high = torch.aminmax(rows, dim=1)
    std, mean = torch.std_mean(rows, dim=1, correction=0)
    norm = torch.linalg.vector_norm(rows, dim=1, dtype=wide)
    nonfinite = rows.shape[1] - torch.isfinite(rows).sum(1)
    return torch.stack([column.to(wide) for column in (norm, low, high, mean, std, nonfinite)], dim=1)
