"""The compiled loops of the integer kernels. They import little, since any edit to an import compiles them again."""
