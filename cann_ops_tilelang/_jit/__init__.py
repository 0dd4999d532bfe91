"""From a list of TileLang programs to kernels that are launched by name, on either accelerator."""
