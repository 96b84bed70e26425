"""The entry point: the list of commands, and the translation of exceptions into messages."""

import errno
import os
import sys
import warnings

import click

from rcnn.cli import data, detect, evaluate, project, stages, train
from rcnn.cli.output import log_to_stderr
from rcnn.stages.common.errors import OUT_OF_DEVICE_MEMORY, RcnnError, is_device_out_of_memory

INTERRUPTED_EXIT_CODE = 130


class _CommandGroup(click.Group):
    """Lists the commands in the order of their definition, and prints expected errors without a traceback."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def invoke(self, ctx: click.Context) -> object:
        try:
            with log_to_stderr(ctx):
                return super().invoke(ctx)
        except RcnnError as error:
            raise click.ClickException(str(error)) from None
        except BrokenPipeError:
            raise
        except OSError as error:
            raise click.ClickException(_format_os_error(error)) from None
        except MemoryError:
            raise click.ClickException("Out of memory. Lower --jobs or proposals.limit.") from None
        except RuntimeError as error:
            if not is_device_out_of_memory(error):
                raise
            raise click.ClickException(OUT_OF_DEVICE_MEMORY) from None
        except KeyboardInterrupt:
            click.echo("\nStopped. Finished work is kept, and the same command resumes.", err=True)
            ctx.exit(INTERRUPTED_EXIT_CODE)


def _format_os_error(error: OSError) -> str:
    message = f"{error.filename}: {error.strerror}." if error.filename else f"{error}."
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        message += " Free some disk (`rcnn clean` may help), then run the command again to resume."
    return message


@click.group(
    cls=_CommandGroup,
    commands=[
        project.init,
        train.train,
        detect.detect,
        *stages.STAGE_COMMANDS,
        evaluate.evaluate,
        evaluate.report,
        detect.explain,
        evaluate.compare,
        project.status,
        project.clean,
        data.data,
        data.download,
        train.paper,
        train.demo,
    ],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="classic-rcnn")
def cli() -> None:
    """R-CNN object detection, stage by stage. Start with `rcnn detect image.jpg` or `rcnn demo`."""


def main() -> None:
    """Configure the process, and run the command line."""
    # rcnn parallelizes with its own threads, beside which idle BLAS threads would spin.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    # PyTorch's threads would spin too, which slows training severalfold while another program needs a core.
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    # An image that Pillow warns about is rejected with an error of its own.
    warnings.filterwarnings("ignore", "Image size .* exceeds limit")
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    cli(prog_name="rcnn")
