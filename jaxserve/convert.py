"""Copies a checkpoint, bit for bit or quantized, into a self-contained Orbax or safetensors folder."""

import argparse
import sys
from collections.abc import Mapping

from jaxserve import cli
from jaxserve.errors import InvalidArgumentError


def _parser() -> argparse.ArgumentParser:
    parser = cli.Parser("convert", __doc__)
    parser.add_argument("--model", "--model-path", required=True, help="A hub id or a checkpoint's folder.")
    parser.add_argument("--output", required=True, metavar="DIR", help="The folder to write.")
    parser.add_argument("--format", choices=("orbax", "safetensors"), default="orbax", help="The default is orbax.")
    parser.add_argument("--quantization", choices=("fp8", "int8"), help="Store the layers' weights in 8 bits.")
    parser.add_argument("--revision", help="A branch, tag or commit of the hub id.")
    parser.add_argument(
        "--overwrite", action="store_true", help="Replace the checkpoint at --output. Its other files stay."
    )
    return parser


def main(argv: list[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    # Imported here, so that `--help` and a bad flag do not wait for JAX.
    from jaxserve.checkpoint.export.folder import export
    from jaxserve.checkpoint.export.output import Output
    from jaxserve.checkpoint.io.lazy import Tensor
    from jaxserve.checkpoint.load import Checkpoint
    from jaxserve.checkpoint.open import is_gguf, open_source, open_tensors

    if is_gguf(arguments.model):
        raise InvalidArgumentError(
            f"{arguments.model} is GGUF, whose blocks neither output format holds. The engine loads it as it is."
        )
    source = open_source(arguments.model, arguments.revision)
    with Output(arguments.output, arguments.overwrite, source.folder) as output:
        tensors: Mapping[str, Tensor]
        if arguments.quantization is None:
            config, tensors = source.read_json("config.json"), open_tensors(source)
        else:
            tensors, config = Checkpoint(
                arguments.model, source.commit, quantization=arguments.quantization
            ).quantized()
        export(output, arguments.format, tensors, config, source)
    print(f"Wrote {len(tensors):,} tensors to {arguments.output}.", file=sys.stderr)
    return 0


if __name__ == "__main__":
    sys.exit(cli.run(main))
