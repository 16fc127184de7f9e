"""The `muon-dist` command. Each subcommand is a module, imported only when it is run."""

import importlib
import sys
from importlib.metadata import version

from muon_dist.dit.errors import InputError

COMMANDS = {
    "train": "train the image-to-3D model, or resume a run",
    "prepare": "turn a folder of meshes into training data",
    "sample": "turn a picture into a mesh with a trained model",
    "compare": "tune Muon and AdamW with one budget, and plot both",
    "plan": "show owners, load, traffic and memory for any number of ranks",
    "check": "under torchrun: is the update right on this cluster, and how fast?",
}
USAGE = "usage: muon-dist COMMAND [--help]\n\n" + "\n".join(
    f"  {name:9}{summary}" for name, summary in COMMANDS.items()
)
EXTRAS = {  # top-level module: the extra that installs it
    **dict.fromkeys(["einops", "jsonargparse", "matplotlib", "numpy", "PIL", "rich"], "train"),
    **dict.fromkeys(["safetensors", "scipy", "skimage", "tensorboard", "trimesh", "yaml"], "train"),
    "deepspeed": "deepspeed",
    "transformers": "hf",
}


def main(argv: list[str] | None = None) -> int:
    """Run a subcommand. What the user can fix is reported in one line, with no traceback."""
    name, *arguments = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if name in ("-h", "--help", "--version"):
        print(version("muon-dist") if name == "--version" else USAGE)
        return 0
    if name not in COMMANDS:
        return _fail(f"no command {name!r}: choose from {', '.join(COMMANDS)}")
    try:
        return importlib.import_module(f"{__name__}.{name}").main(arguments)
    except ModuleNotFoundError as error:
        module = (error.name or "").partition(".")[0]
        if module not in EXTRAS:
            raise
        return _fail(f"{name} needs {module}: pip install 'muon-dist[{EXTRAS[module]}]'")
    except (InputError, OSError) as error:
        return _fail(str(error))
    except KeyboardInterrupt:
        return 130


def _fail(message: str) -> int:
    sys.stderr.write(f"muon-dist: {' '.join(message.split())}\n")
    return 1
