import codecs

import pytest

from saledge.core.errors import InputError
from saledge.models.registry import create_model
from saledge.training.recipe import BUNDLED, load_recipe

TEXT = (BUNDLED / "mcsnet-lite.toml").read_text()


@pytest.mark.parametrize("name", sorted(path.stem for path in BUNDLED.glob("*.toml")))
def test_each_bundled_recipe_builds_its_model(name):
    recipe = load_recipe(name)
    assert create_model(recipe.architecture, recipe.config).architecture == recipe.architecture


def test_a_recipe_saved_on_windows_is_the_same(tmp_path):
    path = tmp_path / "My Recipe.TOML"
    path.write_bytes(codecs.BOM_UTF8 + TEXT.replace("\n", "\r\n").encode())
    assert load_recipe(str(path)) == load_recipe("mcsnet-lite")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("\nepochs", "\nepocs", "unknown key 'epocs'; did you mean 'epochs'"),
        ("default_size = 288", "default_size = 352", "one of sizes"),
        ("default_size = 288", 'default_size = "288"', "default_size must be of type int"),
        ("\nsizes = [160", "\nsizes = [150", "multiples of 32"),
        ("epochs = 14", "epochs = 0", "epochs must be at least 1, got 0"),
        ("duts-test-duplicates.txt", "missing.txt", r"cannot read .*missing\.txt"),
        ('["duts-test-duplicates.txt"]', "3", "exclude_from must be a list, got 3"),
        ("taps =", "tap =", "teacher: unknown key 'tap'"),
        ("[teacher]", "[teacher", "malformed"),
    ],
)
def test_the_error_names_the_invalid_key(old, new, message, tmp_path):
    path = tmp_path / "recipe.toml"
    path.write_text(TEXT.replace(old, new))
    with pytest.raises(InputError, match=message):
        load_recipe(str(path))


def test_exclude_from_reads_files_beside_the_recipe_and_bundled_ones(tmp_path):
    (tmp_path / "mine.txt").write_text("# A comment.\nday/first\n\nsecond image\n")
    path = tmp_path / "recipe.toml"
    path.write_text(
        TEXT.replace("exclude_from = [", 'exclude = ["a"]\nexclude_from = ["mine.txt", ')
    )
    expected = ("a", "day/first", "second image", "ILSVRC2014_train_00019441")
    assert load_recipe(str(path)).exclude == expected


def test_an_unknown_name_lists_the_bundled_recipes():
    with pytest.raises(InputError, match="mcsnet-lite"):
        load_recipe("mcsnet-light")
