"""What tests do to a good argument: another layout, another device or another value."""


def strided(tensor):
    wide = tensor.new_empty((*tensor.shape, 2))
    return wide[..., 1].copy_(tensor)


def unaligned(tensor):
    return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)


def transposed(tensor):
    return tensor.transpose(0, -1).contiguous().transpose(0, -1)


def elsewhere(x):
    return x.to("meta" if x.is_cpu else "cpu")


def becomes(value):
    return lambda _: value
