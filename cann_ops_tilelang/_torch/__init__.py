"""What every op needs of PyTorch: its definition, gradients, argument checks, layouts and tracing.

No other folder uses a private name of PyTorch. Here none is needed to import the package, so a
release of PyTorch that changes one can break only the feature that depends on it.
"""
