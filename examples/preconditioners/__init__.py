"""Preconditioners against optimizers on a remeshing problem: see docs/when-muon-helps.md."""
