"""Reading tensors, models, optimizers, loaders and autograd graphs."""
