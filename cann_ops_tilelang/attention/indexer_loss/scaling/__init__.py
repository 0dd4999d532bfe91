"""The backward pass of both losses, which scales the gradients that the forward pass made."""
