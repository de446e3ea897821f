import pytest
import torch

# A warning is an error, so nothing runs eagerly unnoticed.
STRICT = pytest.mark.filterwarnings("error::tilewright.TilewrightWarning")


def compiled(function, **options):
    return torch.compile(function, backend="tilewright", **options)
