"""A small mcsnet-vit whose random transformer has a large effect on its map."""

import numpy as np
import torch

from saledge.core.model_info import IMAGE, ModelInfo
from saledge.models.export import export_model
from saledge.models.registry import create_model
from tests.int8_models import create_feeds
from tests.models.small_configs import SMALL_CONFIGS

SIZE = 64


def export_small_vit(path):
    """Write the model to `path`, and return its module, in eval mode and before any rounding."""
    torch.manual_seed(0)
    config = SMALL_CONFIGS["mcsnet-vit"]
    model = create_model("mcsnet-vit", config).requires_grad_(False)
    for name, parameter in model.backbone.named_parameters():
        if name.endswith(("gamma", "pos_embed", "cls_token")) or "norm" in name:
            parameter.normal_(0.5, 1)
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1
    model(torch.from_numpy(np.concatenate([frame[IMAGE] for frame in create_feeds(8, SIZE)])))
    export_model(model, ModelInfo("mcsnet-vit", config, (IMAGE,), (SIZE, 96), SIZE), path)
    return model.eval()
