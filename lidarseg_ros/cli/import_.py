"""`lidarseg import`: converts a published checkpoint to a model file."""

from pathlib import Path
from typing import Annotated

import typer

from lidarseg_ros.cli.common import Overwrite
from lidarseg_ros.errors import LidarsegError, require_extra


def import_(
    checkpoint: Annotated[Path, typer.Argument(help="The authors' file or directory.")],
    output: Annotated[
        Path, typer.Option("--output", "-o", help="A .onnx model, or .safetensors to train on.")
    ],
    knn: Annotated[
        bool | None, typer.Option(help="RangeNet++'s kNN vote; unset follows the checkpoint.")
    ] = None,
    overwrite: Overwrite = False,
) -> None:
    """Convert a lidar-bonnetal, SqueezeSegV3, SalsaNext, CENet or RangeViT checkpoint."""
    from lidarseg_ros.io.overwrite import check_output

    if output.suffix not in (".onnx", ".safetensors"):
        raise LidarsegError(f"{output}: a model file's name ends in .onnx or .safetensors")
    check_output(output, overwrite, [checkpoint])
    with require_extra("train", "import"):
        from lidarseg_ros.conversion.families import import_checkpoint
        from lidarseg_ros.networks.serialisation import save_model

    network, metadata = import_checkpoint(checkpoint, knn)
    save_model(network, metadata, output)
    size = f"{metadata.projection.height} x {metadata.projection.width}"
    knn_suffix = ", with kNN" * bool(metadata.knn)
    print(
        f"Saved {output}: {metadata.network}, {size}, {len(metadata.classes)} classes{knn_suffix}"
    )
