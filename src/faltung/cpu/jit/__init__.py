"""The vector layer over LLVM, with its compiler and object cache."""
