"""`lidarseg export`: converts torch weights to an ONNX model, optionally in int8."""

from pathlib import Path
from typing import Annotated

import typer

from lidarseg_ros.cli.common import Overwrite
from lidarseg_ros.errors import LidarsegError, require_extra


def export(
    weights: Annotated[Path, typer.Argument(help="A .safetensors file from `lidarseg train`.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The .onnx file.")],
    int8: Annotated[
        list[Path] | None,
        typer.Option(help="Quantise, calibrating on these scans. Repeatable."),
    ] = None,
    overwrite: Overwrite = False,
) -> None:
    """Convert trainable weights to an ONNX model, which runs without torch."""
    from lidarseg_ros.io.overwrite import check_output
    from lidarseg_ros.io.temporary import create_temporary_directory

    if output.suffix != ".onnx":
        raise LidarsegError(f"{output}: a model file's name ends in .onnx")
    check_output(output, overwrite, [weights])
    with require_extra("train", "export"):
        from lidarseg_ros.inference.precision import quantise_model
        from lidarseg_ros.networks.serialisation import export_onnx, load_weights
    from lidarseg_ros.conversion.calibration import generate_calibration_inputs

    with create_temporary_directory() as directory:
        float_model = directory / output.name if int8 else output
        export_onnx(*load_weights(weights), float_model)
        if int8:
            quantise_model(float_model, generate_calibration_inputs(float_model, int8), output)
    print(f"Saved {output}")
