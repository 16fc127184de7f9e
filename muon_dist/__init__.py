"""A sharded Muon optimizer: one line to adopt, and the same update in every layout."""

from muon_dist.optimizer import Muon
from muon_dist.polar import orthogonalize
from muon_dist.routing import param_groups

__all__ = ["Muon", "orthogonalize", "param_groups"]
