"""These passes turn operators into kernels, lay out their tensors and fuse them."""
