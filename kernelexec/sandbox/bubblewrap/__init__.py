"""The default runtime: Linux namespaces through bubblewrap, with kernels forked from templates."""
