"""DINOv2's vision transformer (Oquab et al., 2023), with 16-pixel patches.

It is defined here so that running a model on a GPU needs PyTorch alone. The tensor names are
timm's. Tokens are float (N, token_count, embed_dim), with the class token first.
"""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from saledge.core.errors import ModelError

PATCH_SIZE = 16
"""DINOv2's 14x14 patch filters are resampled, so that every model shares the same input sizes."""
POSITION_GRID = 24
"""The side of the stored position embedding, which is resized to each input's patch grid."""
HEAD_DIM = 64
MLP_RATIO = 4
BLOCK_NORM_EPSILON = 1e-6
DROP_PATH_PER_BLOCK = 0.1 / 11
"""Stochastic depth rises linearly from 0 in the first block to 0.1 in the twelfth."""
DINOV2_WEIGHTS_FILE = "model.safetensors"
DINOV2_LAYER_NAMES = {
    "norm1": "norm1",
    "attn.proj": "attention.output.dense",
    "norm2": "norm2",
    "mlp.fc1": "mlp.fc1",
    "mlp.fc2": "mlp.fc2",
}


class MultiHeadAttention(nn.Module):
    def __init__(self, embed_dim: int) -> None:
        super().__init__()
        self.qkv = nn.Linear(embed_dim, 3 * embed_dim)
        self.proj = nn.Linear(embed_dim, embed_dim)

    def forward(self, tokens: Tensor) -> Tensor:
        # Splitting before the transpose would make TensorRT split the layer, and run it in FP16.
        heads = self.qkv(tokens).unflatten(2, (-1, HEAD_DIM)).transpose(1, 2)
        attended = F.scaled_dot_product_attention(*heads.chunk(3, 1))
        return self.proj(attended.transpose(1, 2).flatten(2))


class FeedForward(nn.Module):
    def __init__(self, embed_dim: int) -> None:
        super().__init__()
        self.fc1 = nn.Linear(embed_dim, MLP_RATIO * embed_dim)
        self.fc2 = nn.Linear(MLP_RATIO * embed_dim, embed_dim)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.fc2(F.gelu(self.fc1(tokens)))


class LayerScale(nn.Module):
    """Scales a residual branch by channel, and in training drops it for random examples."""

    def __init__(self, embed_dim: int, drop_probability: float) -> None:
        super().__init__()
        self.gamma = nn.Parameter(torch.ones(embed_dim))
        self.drop_probability = drop_probability

    def forward(self, tokens: Tensor) -> Tensor:
        scaled = tokens * self.gamma
        if not (self.training and self.drop_probability):
            return scaled
        return scaled * F.dropout(scaled.new_ones(scaled.shape[0], 1, 1), self.drop_probability)


class TransformerBlock(nn.Module):
    def __init__(self, embed_dim: int, drop_probability: float) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(embed_dim, BLOCK_NORM_EPSILON)
        self.attn = MultiHeadAttention(embed_dim)
        self.ls1 = LayerScale(embed_dim, drop_probability)
        self.norm2 = nn.LayerNorm(embed_dim, BLOCK_NORM_EPSILON)
        self.mlp = FeedForward(embed_dim)
        self.ls2 = LayerScale(embed_dim, drop_probability)

    def forward(self, tokens: Tensor) -> Tensor:
        tokens = tokens + self.ls1(self.attn(self.norm1(tokens)))
        return tokens + self.ls2(self.mlp(self.norm2(tokens)))


class VisionTransformer(nn.Module):
    """Has as many blocks as the last of `feature_layers`, which are block indices, needs."""

    def __init__(self, embed_dim: int, feature_layers: tuple[int, ...]) -> None:
        super().__init__()
        self.feature_layers = feature_layers
        self.patch_embed = nn.Conv2d(3, embed_dim, PATCH_SIZE, PATCH_SIZE)
        self.cls_token = nn.Parameter(torch.zeros(1, 1, embed_dim))
        self.pos_embed = nn.Parameter(torch.zeros(1, embed_dim, POSITION_GRID, POSITION_GRID))
        self.blocks = nn.ModuleList(
            TransformerBlock(embed_dim, DROP_PATH_PER_BLOCK * index)
            for index in range(feature_layers[-1] + 1)
        )
        self.norm = nn.LayerNorm(embed_dim)

    def forward(self, rgb: Tensor) -> list[Tensor]:
        """Normalised (N, 3, H, W) -> (N, embed_dim, H / 16, W / 16) for each feature layer."""
        patches = self.patch_embed(rgb)
        grid = patches.shape[2:]
        patches = patches + F.interpolate(self.pos_embed, grid, mode="bilinear")
        class_tokens = self.cls_token.expand(rgb.shape[0], -1, -1)
        tokens = torch.cat([class_tokens, patches.flatten(2).transpose(1, 2)], 1)
        features = []
        for index, block in enumerate(self.blocks):
            tokens = block(tokens)
            if index in self.feature_layers:
                features.append(self.norm(tokens[:, 1:]).transpose(1, 2).unflatten(2, grid))
        return features

    def load_pretrained(self, name: str) -> None:
        """Copy the weights of a DINOv2 model, given its Hugging Face name or its directory."""
        from huggingface_hub import hf_hub_download
        from safetensors.torch import load_file

        is_directory = Path(name).is_dir()
        source = load_file(
            Path(name, DINOV2_WEIGHTS_FILE)
            if is_directory
            else hf_hub_download(name, DINOV2_WEIGHTS_FILE)
        )
        try:
            state = convert_dinov2_state(source, len(self.blocks))
        except KeyError as error:
            raise ModelError(
                f"{name} is not a DINOv2 model of at least {len(self.blocks)} blocks: "
                f"it has no tensor {error}"
            ) from error
        actual, expected = state["cls_token"].shape[2], self.cls_token.shape[2]
        if actual != expected:
            raise ModelError(f"{name} requires embed_dim = {actual} in the config, got {expected}")
        self.load_state_dict(state)


def convert_dinov2_state(source: Mapping[str, Tensor], block_count: int) -> dict[str, Tensor]:
    """`VisionTransformer`'s state dict, from that of transformers' `Dinov2Model`."""
    from timm.layers import resample_patch_embed

    positions = source["embeddings.position_embeddings"]
    side = round((positions.shape[1] - 1) ** 0.5)
    position_grid = positions[:, 1:].transpose(1, 2).unflatten(2, (side, side))
    filters = source["embeddings.patch_embeddings.projection.weight"]
    state = {
        "cls_token": source["embeddings.cls_token"] + positions[:, :1],
        "pos_embed": F.interpolate(position_grid, POSITION_GRID, mode="bicubic"),
        "patch_embed.weight": resample_patch_embed(filters, [PATCH_SIZE, PATCH_SIZE]),
        "patch_embed.bias": source["embeddings.patch_embeddings.projection.bias"],
        "norm.weight": source["layernorm.weight"],
        "norm.bias": source["layernorm.bias"],
    }
    for index in range(block_count):
        block, layer = f"blocks.{index}", f"encoder.layer.{index}"
        for number in (1, 2):
            state[f"{block}.ls{number}.gamma"] = source[f"{layer}.layer_scale{number}.lambda1"]
        for kind in ("weight", "bias"):
            state[f"{block}.attn.qkv.{kind}"] = torch.cat(
                [
                    source[f"{layer}.attention.attention.{part}.{kind}"]
                    for part in ("query", "key", "value")
                ]
            )
            for name, source_name in DINOV2_LAYER_NAMES.items():
                state[f"{block}.{name}.{kind}"] = source[f"{layer}.{source_name}.{kind}"]
    return state
