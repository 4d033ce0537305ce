import numpy as np
import onnx
import pytest
import torch

from saledge.core.errors import InputError, ModelError
from saledge.models.registry import create_model
from saledge.models.vision_transformer import TransformerBlock, VisionTransformer
from saledge.models.weights import load_model
from tests.compiler.graphs import run_graph
from tests.models.small_configs import SMALL_CONFIGS


def randomize_parameters(module):
    torch.manual_seed(0)
    for parameter in module.parameters():
        parameter.detach().normal_(0, 0.2)
    return module.eval()


@pytest.fixture(scope="module")
def dinov2(tmp_path_factory):
    """A two-block DINOv2 with random weights, and the directory in which it is saved."""
    transformers = pytest.importorskip("transformers")
    config = transformers.Dinov2Config(hidden_size=64, num_hidden_layers=2, num_attention_heads=1)
    model = randomize_parameters(transformers.Dinov2Model(config))
    directory = tmp_path_factory.mktemp("dinov2")
    model.save_pretrained(directory)
    return model, str(directory)


def test_the_map_has_the_input_size_and_every_parameter_has_a_gradient():
    model = create_model("mcsnet-vit", SMALL_CONFIGS["mcsnet-vit"])
    logits = model.logits(torch.randn(4, 6, 32, 64))
    assert [level.shape[1:] for level in logits] == [(1, 32, 64), (1, 4, 8), (1, 2, 4)]
    sum(level.square().sum() for level in logits).backward()
    assert [name for name, weight in model.named_parameters() if weight.grad is None] == []


def test_a_block_has_the_tensor_names_and_the_output_of_timms():
    from timm.models.vision_transformer import Block

    reference = randomize_parameters(Block(128, 2, qkv_bias=True, init_values=1.0))
    block = TransformerBlock(128, 0.1).eval()
    block.load_state_dict(reference.state_dict())
    tokens = 0.01 * torch.randn(2, 5, 128)  # Small enough for the norms' epsilon to matter.
    torch.testing.assert_close(block(tokens), reference(tokens))


def test_pretrained_blocks_match_dinov2(dinov2):
    reference, directory = dinov2
    backbone = VisionTransformer(64, (1,)).eval()
    backbone.load_pretrained(directory)
    tokens = torch.randn(2, 5, 64)
    for block, layer in zip(backbone.blocks, reference.encoder.layer, strict=True):
        torch.testing.assert_close(block(tokens), layer(tokens))


@pytest.mark.parametrize(
    ("embed_dim", "last_block", "message"),
    [(128, 1, "requires embed_dim = 64"), (64, 2, "at least 3 blocks")],
)
def test_pretrained_weights_of_another_size_are_rejected(dinov2, embed_dim, last_block, message):
    with pytest.raises(ModelError, match=message):
        VisionTransformer(embed_dim, (last_block,)).load_pretrained(dinov2[1])


@pytest.mark.parametrize(
    "config", [{"embed_dim": 100}, {"feature_layers": []}, {"feature_layers": [5, 2]}], ids=str
)
def test_an_invalid_config_is_rejected(config):
    with pytest.raises(InputError, match=next(iter(config))):
        create_model("mcsnet-vit", config)


def test_matrices_are_stored_as_int8_and_load_within_half_a_step(small_vit):
    model, path = small_vit
    types = {tensor.name: tensor.data_type for tensor in onnx.load(path).graph.initializer}
    matrices = {name: weight for name, weight in model.state_dict().items() if weight.ndim == 2}
    assert len(matrices) == 8
    loaded = load_model(path)[0].state_dict()
    for name, matrix in matrices.items():
        assert types[name] == onnx.TensorProto.INT8
        steps = matrix.abs().amax(1, keepdim=True) / 127
        assert ((loaded[name] - matrix).abs() / steps).max() < 0.501


def test_the_loaded_module_matches_onnx_runtime_on_a_non_square_batch(small_vit, photo):
    path = small_vit[1]
    images = np.stack([photo[:64, :96], photo[200:264, 200:296]])
    with torch.no_grad():
        expected = load_model(path)[0](torch.from_numpy(images)).numpy()
    assert expected.std() > 0.05
    np.testing.assert_allclose(run_graph(onnx.load(path), image=images)[0], expected, atol=1e-4)


def test_an_int8_matrix_without_scales_is_rejected(small_vit, tmp_path):
    proto = onnx.load(small_vit[1])
    next(x for x in proto.graph.initializer if x.name.endswith("qkv.weight.scale")).name = "other"
    onnx.save(proto, tmp_path / "model.onnx")
    with pytest.raises(ModelError, match=r"no scale .* backbone\.blocks\.0\.attn\.qkv\.weight"):
        load_model(tmp_path / "model.onnx")
