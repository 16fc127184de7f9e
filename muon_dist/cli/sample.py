"""`muon-dist sample RUN_DIR --image photo.png --out shape.glb`"""

from pathlib import Path

from muon_dist.cli.arguments import new_parser, parse
from muon_dist.dit.sample import sample


def main(argv: list[str]) -> int:
    parser = new_parser("sample")
    parser.add_argument("run", help="a run's folder, or its model.safetensors")
    parser.add_argument("--image", required=True, help="a picture of one object")
    parser.add_argument("--out", default="shape.glb", help="the mesh: .glb, .obj, .ply, .stl, .off")
    parser.add_function_arguments(sample, skip={"run", "image", "out"})
    options = parse(parser, argv).as_dict()
    run, image, out = (Path(options.pop(key)).expanduser() for key in ("run", "image", "out"))
    mesh, preview = sample(run, image, out, **options)
    print(f"wrote {mesh} and {preview}")
    return 0
