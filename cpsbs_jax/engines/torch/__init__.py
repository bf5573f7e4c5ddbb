"""PyTorch models. The sampler stays in JAX, and a loop on the host hands it their logits."""

import os

# JAX would take most of a GPU's memory on first use, and the model is PyTorch's.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
