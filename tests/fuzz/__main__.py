"""Fuzz segwright's parsers. The exit status is 1 if an input gives neither a result nor a clear error."""

import argparse
import logging
import sys
from pathlib import Path
from tempfile import mkdtemp

from fuzz.driver import generate_input, run_campaign
from fuzz.targets import TARGETS


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--targets", nargs="+", choices=TARGETS, default=list(TARGETS))
    parser.add_argument("--seconds", type=float, default=600, help="wall time for each target")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--replay", nargs="+", type=int, metavar="INDEX", help="run only these inputs")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    failure_count = 0
    for name in arguments.targets:
        report = run_campaign(TARGETS[name], arguments.seed, arguments.replay or range(2**62), arguments.seconds)
        for signature, (index, details) in report.failures.items():
            fuzz_input = generate_input(TARGETS[name], arguments.seed, index)
            path = Path(mkdtemp(prefix=f"fuzz-{name}-{index}-"), fuzz_input.name)
            path.write_bytes(fuzz_input.contents)
            print(f"{signature}: input {index}, saved as {path}\n{details}\n")
        counts = ", ".join(f"{report.counts[kind]:,} {kind}" for kind in ("read", "rejected", "failed"))
        print(f"{name}: {report.counts.total():,} inputs in {report.cpu_seconds:.0f} CPU seconds; {counts}", flush=True)
        failure_count += len(report.failures)
    return 1 if failure_count else 0


if __name__ == "__main__":
    sys.exit(main())
