"""PyTorch models. The sampler stays in JAX, and a loop on the host hands it their logits."""
