from saledge.core.model_file import open_model
from saledge.core.onnx_session import create_session


def test_unused_initializers_stay_in_the_file_and_log_no_warning(capfd):
    model = open_model("mcsnet-lite")
    assert any(tensor.name.startswith("sides.") for tensor in model.graph.graph.initializer)
    create_session(model.data)
    assert capfd.readouterr() == ("", "")


def test_size_fixes_the_symbolic_dimensions():
    session = create_session(open_model("mcsnet-lite").graph, size=160)
    assert session.get_outputs()[0].shape == [1, 1, 160, 160]
