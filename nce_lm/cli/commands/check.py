"""`nce-lm check`."""

from dataclasses import asdict
from typing import TYPE_CHECKING

from nce_lm.base.errors import NceLmError
from nce_lm.cli import options
from nce_lm.cli.command import Call, command
from nce_lm.cli.output import print_result

if TYPE_CHECKING:
    from nce_lm.checking import DeviceResult


@command("--device --precision --threads")
def check(call: Call, json: options.Json = False) -> None:
    """Test and time this machine's devices. It needs no data.

    \b
      nce-lm check
    """
    from nce_lm.checking import check_devices, describe_machine

    machine = describe_machine()
    results = check_devices(call.config.runtime)
    lines = [f"{name:<11}{fact}" for name, fact in machine.items()]
    for result in results:
        lines += ["", *_describe_device(result)]
    failed = [result.device for result in results if result.problem]
    report = {"passed": not failed, "machine": machine, "devices": list(map(asdict, results))}
    print_result(report, json, "\n".join(lines))
    if failed:
        raise NceLmError(
            f"the check failed on {' and '.join(failed)}. Paste the report above into a bug report."
        )


def _describe_device(result: "DeviceResult") -> list[str]:
    lines = [f"{result.device:<11}{result.name}"]
    if result.trained_per_second:
        lines.append(f"  trains   {result.trained_per_second:,.0f} tokens/s in {result.training}")
    if result.scored_per_second:
        lines.append(f"  scores   {result.scored_per_second:,.0f} tokens/s")
    if result.differences:
        differences = [f"{size:.0e} in {name}" for name, size in result.differences.items()]
        lines.append(f"  differs  from plain torch on the CPU by {', '.join(differences)}")
    lines.append(f"  FAILED   {result.problem}" if result.problem else "  passed")
    return lines
