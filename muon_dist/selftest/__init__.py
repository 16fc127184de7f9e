"""A small model with known gradients, run under each engine: what `muon-dist check` uses."""
