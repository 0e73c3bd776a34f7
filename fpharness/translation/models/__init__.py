"""The translation models. They hold no casts or autograd functions: the kernels take care of precision."""
