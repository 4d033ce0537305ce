"""A config for each architecture that is quick to build, run and export."""

SMALL_CONFIGS = {
    "mcsnet-lite": {},
    "mcsnet-vit": {"embed_dim": 128, "feature_layers": [0, 1]},
    "hanet-lite": {},
    "mcsnet": {"width": 0.125},
    "hanet": {"width": 0.125},
}
