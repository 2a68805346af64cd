"""The peak memory of `kapitsa batch` by the number of rows.

The default model is the tiny sample, so that no weights hide what the rows cost.
"""

import json
import os
import random
import sys
import tempfile
from pathlib import Path

from kapitsa._cli.table import figure, format_table
from parts.flags import parser
from parts.memory import MB, peak_bytes

_SAMPLE = Path(__file__).parents[1] / "tests" / "samples" / "version-1.kap"


def peak_of_job(model: str, count: int, threads: int) -> int:
    dice = random.Random(0)
    with tempfile.TemporaryDirectory() as folder:
        source, out = Path(folder, "in"), Path(folder, "out")
        with source.open("w") as file:
            for number in range(count):
                ids = [dice.randrange(2, 30) for _ in range(8)]
                row = {"custom_id": f"request-{number}", "prompt": ids, "user": "x" * 500}
                print(json.dumps(row), file=file)
        command = [sys.executable, "-m", "kapitsa", "batch", model, str(source), str(out)]
        command += ["--max-tokens=2", f"--threads={threads}"]
        _, status, usage = os.wait4(os.posix_spawn(sys.executable, command, os.environ), 0)
    return peak_bytes(usage) if status == 0 else sys.exit("the job failed")


def main() -> None:
    flags = parser(__doc__, str(_SAMPLE))
    flags.add_argument("--rows", type=int, nargs="+", default=[10_000, 100_000])
    arguments = flags.parse_args()
    peaks = [peak_of_job(arguments.model, count, arguments.threads) for count in arguments.rows]
    rows = [["rows", "peak, MB", "over the first"]]
    for count, peak in zip(arguments.rows, peaks, strict=True):
        rows.append([str(count), figure(peak / MB, 1), figure(peak / peaks[0], unit="x")])
    print(format_table(rows))


if __name__ == "__main__":
    main()
