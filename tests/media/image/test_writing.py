import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from saledge.media.image.writing import write_image


@given(st.integers(1, 700), st.integers(1, 300), st.sampled_from([(), (2,), (3,), (4,)]))
def test_png_round_trip_is_lossless(tmp_path_factory, height, width, channels):
    pixels = np.random.default_rng(0).integers(0, 256, (height, width, *channels), np.uint8)
    path = tmp_path_factory.getbasetemp() / "written.png"
    write_image(path, pixels, b"a profile")
    with Image.open(path) as image:
        image.verify()
    with Image.open(path) as image:
        assert np.array_equal(image, pixels)
        assert image.info["icc_profile"] == b"a profile"
