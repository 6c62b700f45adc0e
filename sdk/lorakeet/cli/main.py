"""Declares the commands and their options. Each command defers its imports, to keep --help fast."""

import json
import re
import sys
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.shell_completion import ShellComplete, get_completion_class

from lorakeet.cli.import_command import import_config
from lorakeet.cli.options import (
    cluster_options,
    columns_option,
    connect,
    given_cluster_options,
    given_namespace,
    json_option,
    name_argument,
    namespace_option,
    parse_pairs,
    result_options,
    with_client,
    with_cluster_errors,
    with_error_handling,
)
from lorakeet.cli.status_commands import compare, list_jobs, status

if TYPE_CHECKING:
    from lorakeet.client import Client
    from lorakeet.manifest import Manifest

manifest_argument = click.argument("file", type=click.Path(path_type=Path))
data_argument = click.argument("data", type=click.Path(exists=True, dir_okay=False, path_type=Path))
result_argument = click.argument("folder", type=click.Path(file_okay=False))
max_tokens_option = click.option("--max-tokens", type=click.IntRange(1), default=256, show_default=True)
output_option = click.option(
    "--output", metavar="DIR", help="Override spec.output.uri with a folder or a bucket's URI."
)
set_option = click.option(
    "--set",
    "overrides",
    metavar="PATH=VALUE",
    multiple=True,
    help="Override a field of the spec, as in training.epochs=1. null removes it. Can be repeated.",
)


def _read(file: Path, overrides: tuple[str, ...]) -> "Manifest":
    from lorakeet.manifest import parse_override, read_manifest

    return read_manifest(file, [*map(parse_override, overrides)])


class _OrderedGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)


@click.group(cls=_OrderedGroup, context_settings={"help_option_names": ["-h", "--help"]})
@cluster_options
@click.version_option(package_name="lorakeet")
def main() -> None:
    """Fine-tune language models, on Kubernetes or on this machine.

    Exit codes: 0 success, 2 invalid manifest or inputs, 143 stopped, 1 any other error.
    """


@main.command()
@data_argument
@click.option(
    "--model", help="The model to tune. Defaults to SmolLM2-135M-Instruct, or for images SmolVLM-256M-Instruct."
)
@click.option("--output", metavar="URI", help="Where results go, such as s3://adapters.")
@click.option("--secret", metavar="NAME", help="The Secret that holds the storage credentials.")
@click.option("--gpus", type=click.IntRange(0), help="GPUs to train on; 0 for the CPU.")
@click.option("--name", help="The job's name. Defaults to the data file's name.")
@click.option(
    "-f", "--file", type=click.Path(path_type=Path), default="job.yaml", show_default=True, help="The file to write."
)
@with_error_handling
def init(
    data: Path,
    file: Path,
    name: str | None,
    model: str | None,
    output: str | None,
    secret: str | None,
    gpus: int | None,
) -> None:
    """Write a commented manifest for a data file."""
    from lorakeet.cli.init import write_manifest

    write_manifest(data, file, name, model, output, secret, gpus)


main.add_command(import_config)


@main.command()
@manifest_argument
@click.option("--show", type=click.IntRange(0), default=0, metavar="N", help="Print N rows as the model sees them.")
@click.option("--gpu-memory", metavar="SIZE", help="Estimate memory use on GPUs of this size, such as 24Gi.")
@set_option
@output_option
@json_option
@namespace_option
@with_error_handling
def check(
    file: Path,
    overrides: tuple[str, ...],
    show: int,
    gpu_memory: str | None,
    output: str | None,
    output_format: str | None,
) -> int:
    """Check a manifest, its model and every row of its data."""
    from lorakeet.api.spec_hardware import as_bytes
    from lorakeet.cli.local_commands import ManifestRun

    try:
        gpu_bytes = as_bytes(gpu_memory) if gpu_memory else None
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="--gpu-memory") from None
    local, as_json = ManifestRun(_read(file, overrides), output, given_namespace()), output_format == "json"
    return local.as_command(partial(local.check, show=show, gpu_bytes=gpu_bytes, as_json=as_json), as_json=as_json)


@main.command()
@manifest_argument
@set_option
@output_option
@json_option
@namespace_option
@with_error_handling
def run(file: Path, overrides: tuple[str, ...], output: str | None, output_format: str | None) -> int:
    """Run a job or a sweep on this machine, on its GPUs if it has any."""
    from lorakeet.cli.local_commands import ManifestRun

    local = ManifestRun(_read(file, overrides), output, given_namespace())
    return local.as_command(local.run, as_json=output_format == "json")


@main.command()
@manifest_argument
@click.option(
    "--upload-to",
    metavar="URI",
    envvar="LORAKEET_UPLOAD_TO",
    help="A folder in a bucket to upload local files to. Defaults to a folder under the job's output.",
)
@click.option("-d", "--detach", is_flag=True, help="Exit without following the job.")
@set_option
@json_option
@with_client
def submit(
    client: "Client",
    file: Path,
    overrides: tuple[str, ...],
    upload_to: str | None,
    detach: bool,
    output_format: str | None,
) -> int:
    """Upload a manifest's local files, apply it, and show its progress."""
    from lorakeet.cli.cluster_commands import submit_manifest

    return submit_manifest(client, _read(file, overrides), upload_to, detach=detach, as_json=output_format == "json")


def _parse_duration(_: click.Context, __: click.Parameter, text: str | None) -> float | None:
    if text is None:
        return None
    if not re.fullmatch(r"([0-9]+(\.[0-9]+)?[dhms])*([0-9]+)?", text) or not text:
        raise click.BadParameter("write it as 90s, 30m, 1h30m or 7d")
    return sum(
        float(count) * {"d": 86400, "h": 3600, "m": 60}.get(unit, 1)
        for count, unit in re.findall(r"([0-9.]+)(\D?)", text)
    )


@main.command()
@name_argument
@click.option("--timeout", metavar="TIME", callback=_parse_duration, help="Exit with code 1 after this long, e.g. 2h.")
@json_option
@with_client
def wait(client: "Client", name: str, timeout: float | None, output_format: str | None) -> int:
    """Show a job's progress until it ends. Exits with 0 on success."""
    from lorakeet.cli.cluster_commands import follow_jobs

    return follow_jobs(client, [name], timeout, as_json=output_format == "json")


main.add_command(list_jobs)
main.add_command(status)
main.add_command(compare)


@main.command()
@json_option
@with_client
def classes(client: "Client", output_format: str | None) -> None:
    """List the classes that the namespace may use, with their limits."""
    from lorakeet.cli.class_output import print_classes

    click.echo(client.classes().dump()) if output_format else print_classes(client.classes())


def _parse_age(context: click.Context, option: click.Parameter, text: str) -> float | None:
    if text[-1:].isdigit():
        raise click.BadParameter("give it a unit, as in 30d or 12h")
    return _parse_duration(context, option, text)


output_argument = click.argument("output", required=False)
class_option = click.option("--class", "class_name", metavar="NAME", help="The class whose output and Secret to use.")
secret_option = click.option("--secret", metavar="NAME", help="The Secret with the bucket's credentials.")


@main.command()
@output_argument
@class_option
@secret_option
@json_option
@with_cluster_errors
def runs(output: str | None, class_name: str | None, secret: str | None, output_format: str | None) -> None:
    """List the stored runs and uploads, with their sizes.

    OUTPUT is the jobs' output.uri, or a folder of local runs such as lorakeet-runs. It defaults to the class's output.
    In a local folder, the namespace defaults to `default`.
    """
    from lorakeet.cli.storage_commands import list_runs, open_output

    with open_output(_connect, given_namespace(), output, class_name, secret) as opened:
        list_runs(*opened, as_json=output_format == "json")


@main.command()
@output_argument
@click.option("--checkpoints", is_flag=True, help="Delete the checkpoints of finished runs.")
@click.option("--replaced-runs", is_flag=True, help="Delete runs that an edit of their job has replaced.")
@click.option("--deleted-jobs", is_flag=True, help="Delete the runs of jobs that are no longer on the cluster.")
@click.option("--uploads", is_flag=True, help="Delete uploads that no job names.")
@click.option(
    "--older-than",
    metavar="TIME",
    default="0s",
    callback=_parse_age,
    help="Only folders last written this long ago, e.g. 30d.",
)
@click.option("--yes", is_flag=True, help="Delete without asking.")
@class_option
@secret_option
@with_cluster_errors
def prune(
    output: str | None, older_than: float, yes: bool, class_name: str | None, secret: str | None, **kinds: bool
) -> None:
    """Show which stored files are no longer needed, and then delete them.

    OUTPUT is as for `lorakeet runs`. It keeps whatever a kept run or a job that you may list needs, published runs,
    and folders that were used in the last five minutes.
    """
    from lorakeet.api.job_class import Retention
    from lorakeet.cli.storage_commands import open_output, prune_runs

    if not any(kinds.values()):
        raise click.UsageError("Choose what to delete: --checkpoints, --replaced-runs, --deleted-jobs or --uploads.")
    retention = Retention().replace(**{f"{kind}_seconds": int(older_than) for kind, chosen in kinds.items() if chosen})
    with open_output(_connect, given_namespace(), output, class_name, secret) as opened:
        prune_runs(*opened, retention, confirmed=yes)


def _connect() -> "Client":
    return connect(click.get_current_context())


@main.command()
@name_argument
@click.option("-f", "--follow", is_flag=True, help="Stream logs, across pod restarts, until the job ends.")
@click.option("--node", type=click.IntRange(0), default=0, help="The index of the training pod.")
@with_client
def logs(client: "Client", name: str, follow: bool, node: int) -> None:
    """Print a job's logs."""
    from lorakeet.api.termination import printable

    line = None
    for line in client.logs(name, node=node, follow=follow):
        click.echo(printable(line))
    if line is None:
        click.echo(f"No logs found for node {node} of {name}. Check the job with `lorakeet status {name}`.", err=True)


@main.command()
@name_argument
@with_client
def suspend(client: "Client", name: str) -> None:
    """Make a job save a checkpoint and release its GPUs."""
    client.suspend(name)
    click.echo(f"{client.find(name).kind.lower()}/{name} suspended")


@main.command()
@name_argument
@with_client
def resume(client: "Client", name: str) -> None:
    """Resume a suspended job."""
    client.resume(name)
    click.echo(f"{client.find(name).kind.lower()}/{name} resumed")


@main.command()
@name_argument
@with_client
def retry(client: "Client", name: str) -> None:
    """Retry a failed job from its last checkpoint."""
    client.retry(name)
    click.echo(f"{client.find(name).kind.lower()}/{name} retried")


@main.command()
@name_argument
@click.argument("folder", type=click.Path(path_type=Path), required=False)
@click.option("--step", type=int, help="Download this step's checkpoint instead of the result.")
@click.option("--merged", is_flag=True, help="Download the merged model instead of the adapter.")
@with_client
def download(client: "Client", name: str, folder: Path | None, step: int | None, merged: bool) -> None:
    """Download and verify a job's result, report and predictions, into FOLDER or ./NAME."""
    folder = folder or Path(name if step is None else f"{name}-step-{step}")
    click.echo(f"Verified, and saved in {client.download(name, folder, step=step, merged=merged)}")


@main.command("eval")
@result_argument
@data_argument
@click.option(
    "--metric",
    "metrics",
    metavar="NAME",
    multiple=True,
    help="A built-in metric, or one of the run's graders. Can be repeated. Defaults to the run's, or exactMatch.",
)
@columns_option
@result_options
@click.option("--max-tokens", type=click.IntRange(1), help="Override the run's evaluation.maxNewTokens.")
@click.option("--objective", metavar="TYPE", help="Override the run's objective.type, as with sft.")
@click.option(
    "--grader-url",
    "grader_urls",
    metavar="NAME=URL",
    multiple=True,
    callback=parse_pairs,
    help="The URL of one of the run's judge or http graders. Can be repeated.",
)
@click.option("--output", metavar="DIR", help="Where the report and predictions go. Defaults to ./lorakeet-runs.")
@click.option("-o", "output_format", type=click.Choice(["json"]), help="Print the status, with the scores, as JSON.")
@with_cluster_errors
def evaluate(folder: str, data: Path, output: str | None, output_format: str | None, **options: Any) -> int:
    """Score a result on the rows of DATA, on this machine.

    FOLDER is the folder of an adapter, a model, a checkpoint or a run, or else a job's name.
    """
    from lorakeet.cli import result_commands
    from lorakeet.local.eval_spec import EvalOptions

    result = result_commands.find_result(folder, given_cluster_options())
    return result_commands.evaluate(result, data, EvalOptions(**options), output, as_json=output_format == "json")


def _exec_on_result(module: str, folder: str, paths: list[Path], options: dict[str, Any]) -> None:
    """Hands over to a trainer module, whose options have the same names."""
    from lorakeet.cli.result_commands import find_result
    from lorakeet.local.trainer_process import exec_trainer

    words = [
        f"--{name.replace('_', '-')}{'' if each is True else f'={each}'}"
        for name, value in options.items()
        for each in (value if isinstance(value, tuple) else [value])
        if each is not None and each is not False
    ]
    exec_trainer(module, [*words, "--", *map(str, [find_result(folder, given_cluster_options()).folder, *paths])])


@main.command()
@result_argument
@data_argument
@columns_option
@result_options
@max_tokens_option
@with_cluster_errors
def predict(folder: str, data: Path, columns: dict[str, str], **options: Any) -> None:
    """Print each row of DATA with a result's answer, as JSON lines.

    FOLDER is the folder of an adapter, a model, a checkpoint or a run, or else a job's name.
    """
    _exec_on_result("commands.predict", folder, [data], options | {"columns": json.dumps(columns)})


@main.command()
@result_argument
@click.option("-m", "--message", multiple=True, help="Send this message and exit. Can be repeated.")
@click.option(
    "--image",
    multiple=True,
    type=click.Path(exists=True, dir_okay=False),
    help="An image that each new chat starts with. Can be repeated.",
)
@click.option("--tools", type=click.Path(exists=True, dir_okay=False), help="A JSON list of tools that it may call.")
@result_options
@max_tokens_option
@with_cluster_errors
def chat(folder: str, **options: Any) -> None:
    """Chat with a result next to its base model.

    FOLDER is the folder of an adapter, a model, a checkpoint or a run, or else a job's name.
    """
    _exec_on_result("commands.chat", folder, [], options)


@main.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
def completion(shell: str) -> None:
    """Print a completion script: source <(lorakeet completion bash)."""
    completer = get_completion_class(shell)
    assert completer
    click.echo(completer(main, {}, "lorakeet", "_LORAKEET_COMPLETE").source())


def as_plugin() -> None:
    main(prog_name="kubectl lorakeet")


def complete_for_kubectl() -> None:
    """kubectl's completion hook: takes the words typed so far, and prints one choice per line, then a directive."""
    *words, incomplete = sys.argv[1:] or [""]
    choices = ShellComplete(main, {}, "lorakeet", "").get_completions(words, incomplete)
    plain = [each.value for each in choices if each.type == "plain"]
    click.echo("\n".join([*plain, ":4" if len(plain) == len(choices) else ":0"]))  # 4: no file completion.
