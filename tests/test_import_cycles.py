"""No module imports itself, through any chain. Function-level and TYPE_CHECKING imports count."""

from graphlib import TopologicalSorter

import pytest

grimp = pytest.importorskip("grimp")


def test_the_module_import_graph_is_acyclic():
    # Unlike import-linter's acyclic_siblings, this also finds cycles through an `__init__.py`.
    graph = grimp.build_graph("saledge", exclude_type_checking_imports=False, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert "saledge.backends.registry" in imports["saledge.backends.selection"]
    TopologicalSorter(imports).prepare()  # Its CycleError lists the modules of one cycle.
