"""Registers the backend "cohort" with `torch.distributed`."""

from cohort.torch._registration import Options, register, serve_gloo

__all__ = ["Options", "serve_gloo"]

register()
