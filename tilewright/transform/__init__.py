"""Each file here is a pass from `IRModule` to `IRModule`. `pipeline` lists them in order."""
