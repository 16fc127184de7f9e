"""An image-to-3D diffusion transformer and its trainer, built on Muon's public interface."""
