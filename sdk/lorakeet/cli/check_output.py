"""Prints the result of `lorakeet check`: sample rows, data statistics and the training plan."""

from itertools import zip_longest

from rich.console import Console
from rich.text import Text

from lorakeet.api.plan import Plan
from lorakeet.api.spec_hardware import as_gibibytes
from lorakeet.api.status import Status
from lorakeet.api.termination import printable
from lorakeet.protocol.check_result import CheckResult

_BAR_WIDTH = 40


def print_check_result(status: Status, result: CheckResult, console: Console) -> None:
    assert status.data
    assert status.plan
    data, plan = status.data, status.plan
    unicode = not console.options.ascii_only
    opening, closing = ("⟦", "⟧") if unicode else ("[[", "]]")
    for number, (row, note) in enumerate(zip_longest(result.rows, result.notes), 1):
        for branch, sequence in enumerate(row, 1):
            part = f", sequence {branch} of {len(row)}" if len(row) > 1 else ""
            heading = f"--- Row {number}{part}" + (f", {note}" if note else "")
            heading += f"; trained tokens are in {opening} {closing}" if any(each.trained for each in sequence) else ""
            console.print(heading, style="bold", markup=False)
            text = Text()
            for span in sequence:
                shown = printable(span.text).encode(console.encoding, "backslashreplace").decode(console.encoding)
                text.append(f"{opening}{shown}{closing}" if span.trained else shown, "green" if span.trained else "")
            console.print(text, end="\n\n")

    affected = {"skipped": data.skipped_rows, "truncated": data.truncated_rows}
    rows = [f"{data.rows:,} for training", f"{data.validation_rows:,} for validation"]
    rows += [f"{data.test_rows:,} for testing"] if data.test_rows else []
    lines = [f"Rows    {', '.join(rows + [f'{count:,} {what}' for what, count in affected.items() if count])}"]
    if data.tokens:
        fraction = data.labelled_tokens / data.tokens
        trained = f", of which {data.labelled_tokens:,} are trained ({fraction:.1%})"
        lines.append(f"Tokens  {data.tokens:,}{trained if fraction else ' in prompts'}")
    if data.images:
        lines.append(f"Images  {data.images:,}, which are {data.image_tokens or 0:,} of the training tokens")
    if plan.total_steps:
        lines.append(f"Steps   {plan.total_steps:,}")
        lines.append(f"Trains  {plan.trainable_parameters:,} of {plan.total_parameters:,} parameters")
    else:
        lines.append("Steps   0, so the job only evaluates")
    lines += [*_plan_lines(plan), f"Run     {status.run_id}"]
    max_rows = max((each.rows for each in result.histogram), default=0)
    lines += ["", "Tokens in a row"] if max_rows else []
    for each in result.histogram if max_rows else []:
        bar = ("█" if unicode else "#") * -(-each.rows * _BAR_WIDTH // max_rows)
        lines.append(f"{each.low:>8,} - {each.high:<8,}{each.rows:>10,} {bar}")
    console.print(Text("\n".join(lines)))


def describe_plan(plan: Plan) -> str:
    settings = [
        f"{plan.ranks} x {'GPU' if plan.device == 'cuda' else 'CPU'}",
        plan.precision,
        f"ZeRO-{plan.zero_stage}{' with offload' if plan.offload else ''}",
        f"{'' if plan.gradient_checkpointing else 'no '}gradient checkpointing"
        + (f" in {plan.checkpointed_layers} layers" if plan.checkpointed_layers else ""),
        *(["MLPs in tiles"] if plan.mlp_tile_tokens else []),
        *(["layer inputs in host memory"] if plan.offload_activations else []),
        f"{plan.micro_batch_tokens:,} tokens at a time",
    ]
    return ", ".join(settings)


def _plan_lines(plan: Plan) -> list[str]:
    assert plan.memory
    components = {
        "weights": plan.memory.weight_bytes,
        "optimizer": plan.memory.optimizer_bytes,
        "activations": plan.memory.activation_bytes,
        "working space": plan.memory.working_bytes,
    }
    sizes = ", ".join(f"{name} {as_gibibytes(size)}" for name, size in components.items())
    return [f"Plan    {describe_plan(plan)}", f"Memory  about {as_gibibytes(plan.memory.total)} a rank: {sizes}"]
