"""Image-shaped tensors as a PNG grid."""

import math

import torch

_MOST_IMAGES, _SMALLEST_SIDE, _TILE = 64, 4, 64
_CHANNELS = (1, 3, 4)


def as_images(tensor: torch.Tensor) -> torch.Tensor | None:
    """The tensor as N x H x W x C, if it is NCHW, NHWC or one CHW image."""
    if tensor.is_nested or tensor.layout is not torch.strided or tensor.is_complex() or not tensor.numel():
        return None
    images = tensor[None] if tensor.dim() == 3 and tensor.shape[0] in (1, 3) else tensor
    if images.dim() != 4:
        return None
    if images.shape[1] in _CHANNELS and min(images.shape[2:]) >= _SMALLEST_SIDE:
        return images.permute(0, 2, 3, 1)
    return images if images.shape[3] in _CHANNELS and min(images.shape[1:3]) >= _SMALLEST_SIDE else None


def write_grid(images: torch.Tensor, path: str) -> None:
    """The batch's range is stretched to black and white, and non-finite values are magenta."""
    from PIL import Image

    images = images[:_MOST_IMAGES, :, :, :3].double().expand(-1, -1, -1, 3)
    finite = images.isfinite()
    low, high = images[finite].aminmax() if finite.any() else (0, 1)
    pixels = ((images - low) / (high - low or 1) * 255).nan_to_num().clamp(0, 255).round().to(torch.uint8)
    pixels[~finite.all(3)] = torch.tensor([255, 0, 255], dtype=torch.uint8)
    zoom = max(1, _TILE // max(pixels.shape[1:3]))
    height, width = pixels.shape[1] * zoom, pixels.shape[2] * zoom
    columns = math.ceil(math.sqrt(len(pixels)))
    grid = Image.new("RGB", (columns * (width + 2) + 2, math.ceil(len(pixels) / columns) * (height + 2) + 2), "gray")
    for index, tile in enumerate(pixels):
        picture = Image.fromarray(tile.contiguous().numpy()).resize((width, height), Image.Resampling.NEAREST)
        grid.paste(picture, (2 + index % columns * (width + 2), 2 + index // columns * (height + 2)))
    grid.save(path)
