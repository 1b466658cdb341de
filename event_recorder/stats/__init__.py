"""Statistics of tensors, taken without changing them and without waiting for a device."""
