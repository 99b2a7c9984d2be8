"""Label manifests, and discovery of the input files that a path names."""
