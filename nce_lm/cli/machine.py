"""`check`."""

from dataclasses import asdict

from nce_lm.base.errors import NceLmError
from nce_lm.cli import options
from nce_lm.cli.options import Call, command
from nce_lm.cli.terminal import print_result


@command("--device --precision --threads")
def check(call: Call, json: options.Json = False) -> None:
    """Test and time this machine's devices. It needs no data.

    \b
      nce-lm check
    """
    from nce_lm import checking

    facts, results = checking.machine(), checking.check(call.config.runtime)
    rows = [f"{name:<11}{fact}" for name, fact in facts.items()]
    for result in results:
        rows += ["", f"{result.device:<11}{result.name}"]
        if result.trained_per_second:
            rows += [f"  trains   {result.trained_per_second:,.0f} tokens/s in {result.training}"]
        if result.scored_per_second:
            rows += [f"  scores   {result.scored_per_second:,.0f} tokens/s"]
        if differences := ", ".join(f"{x:.0e} in {key}" for key, x in result.differences.items()):
            rows += [f"  differs  from plain torch on the CPU by {differences}"]
        rows += [f"  FAILED   {result.problem}" if result.problem else "  passed"]
    failed = [result.device for result in results if result.problem]
    report = {"passed": not failed, "machine": facts, "devices": [*map(asdict, results)]}
    print_result(report, json, "\n".join(rows))
    if failed:
        raise NceLmError(
            f"the check failed on {' and '.join(failed)}. Paste the report above into a bug report."
        )
