"""The architectures, by name."""

from collections.abc import Mapping
from typing import Any

from saledge.core.errors import ModelError
from saledge.core.settings import parse_table
from saledge.models.base import SaliencyModel
from saledge.models.hanet import HANet
from saledge.models.hanet_lite import HANetLite
from saledge.models.mcsnet import MCSNet
from saledge.models.mcsnet_lite import MCSNetLite
from saledge.models.mcsnet_vit import MCSNetViT

ARCHITECTURES: dict[str, type[SaliencyModel]] = {
    model.architecture: model for model in (MCSNetLite, MCSNetViT, HANetLite, MCSNet, HANet)
}


def get_model_type(name: str) -> type[SaliencyModel]:
    if name not in ARCHITECTURES:
        raise ModelError(f"no architecture {name!r}: choose one of {', '.join(ARCHITECTURES)}")
    return ARCHITECTURES[name]


def create_model(name: str, config: Mapping[str, Any] | None = None) -> SaliencyModel:
    """A model with random weights. `config` overrides the architecture's defaults."""
    model = get_model_type(name)
    return model(parse_table(model.config_type, config or {}, f"{name}'s config"))
