"""PyTorch calls this at the end of every `import torch`, so it imports nothing unless asked."""

import os

# `python -m cohort.torch` sets it for the processes that its program starts.
VARIABLE = "COHORT_SERVE_GLOO"


def serve_gloo_if_asked() -> None:
    if os.environ.get(VARIABLE, "").strip().lower() in ("1", "on", "true", "yes"):
        from cohort.torch._registration import serve_gloo

        serve_gloo()
