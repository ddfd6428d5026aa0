"""No module imports itself by way of others, not even from inside a function."""

from graphlib import TopologicalSorter

import grimp

ALLOWED = [
    # An ml_dtypes or torch array is read as the codes of its own format, which the catalogue knows.
    ("hwsim.formats.base", "hwsim.formats.exchange"),
    # A block format takes its parts by name, and the catalogue is made of block formats.
    ("hwsim.formats.blocks", "hwsim.formats.registry"),
    # numba loads only for large arrays, and the kernels' argument records are in `lookup`.
    ("hwsim.formats.lookup", "hwsim.formats.kernels"),
]


def test_the_imports_have_no_cycle():
    graph = grimp.build_graph("hwsim", exclude_type_checking_imports=True, cache_dir=None)
    imports = {module: set(graph.find_modules_directly_imported_by(module)) for module in graph.modules}
    for importer, imported in ALLOWED:
        imports[importer].remove(imported)  # An entry that is out of date raises KeyError.
    TopologicalSorter(imports).prepare()  # Its CycleError lists the modules of a cycle.
