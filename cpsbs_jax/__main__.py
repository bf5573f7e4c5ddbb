"""`python -m cpsbs_jax` is the `cpsbs` command."""

from cpsbs_jax.cli.main import main

main()
