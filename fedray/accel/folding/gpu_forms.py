"""On a GPU these layers replace PyTorch's own, which are slow on a stack or give other bits from run to run."""

from torch import Tensor
from torch.nn import functional

MOST_PATCH_ENTRIES = 2**25
"""`convolution` copies out all the patches of its input, so it is only for inputs whose patches are no larger."""


def convolution(x: Tensor, weight: Tensor, bias: Tensor | None, clients: int, stride: tuple, padding: tuple) -> Tensor:
    """Convolve each client's channels with its own weights, as one batched matrix product.

    A grouped convolution would do the same, but cuDNN launches separate kernels for each group.
    """
    padded = functional.pad(x.movedim(1, -1), (0, 0, padding[1], padding[1], padding[0], padding[0]))
    patches = padded.unflatten(3, (clients, -1))
    patches = patches.unfold(1, weight.shape[2], stride[0]).unfold(2, weight.shape[3], stride[1])
    # The axes become clients × samples × height × width × kernel rows × kernel columns × channels.
    patches = patches.permute(3, 0, 1, 2, 5, 6, 4)
    samples, height, width = patches.shape[1:4]
    outputs = len(weight) // clients
    matrices = weight.movedim(1, -1).reshape(clients, 1, outputs, -1).mT
    # With few outputs, the weights' gradient is a small matrix of very long sums.
    # A separate product for each sample spreads those sums over the GPU.
    products = samples if height * width > 2 * outputs else 1
    out = patches.reshape(clients, products, -1, matrices.shape[2]) @ matrices
    out = out.view(clients, samples, height, width, -1).permute(1, 2, 3, 0, 4).flatten(3).contiguous()
    if bias is not None:
        out = out + bias.to(out.dtype)
    return out.movedim(-1, 1)
