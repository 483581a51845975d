"""The back end of torch.compile, which hands a graph's convolutions to convprof and leaves the rest to Inductor."""
