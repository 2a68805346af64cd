"""The server's resident memory and prefix cache over many different requests, four at a time."""

import random
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from kapitsa._cli.table import format_table
from parts.flags import SMALL_MODEL, parser
from parts.memory import resident_bytes
from parts.servers import Server, our_server

_REPORTS = 10
_CLIENTS = 4


def ask(server: Server, number: int) -> None:
    """Both APIs, greedy and sampled, and now and then a schema."""
    dice = random.Random(number)
    text = " ".join(str(dice.randrange(100)) for _ in range(dice.randrange(1, 6)))
    body = {"messages": [{"role": "user", "content": text}], "max_tokens": 3}
    body |= {"temperature": number % 3 / 2}
    if number % 10 == 0:
        body |= {"response_format": {"type": "json_object"}}
    server.call("/v1/messages" if number % 2 else "/v1/chat/completions", body)


def main() -> None:
    flags = parser(__doc__, SMALL_MODEL)
    flags.add_argument("--requests", type=int, default=1000)
    flags.add_argument("--cache-mb", type=int, default=64)
    arguments = flags.parse_args()
    options = ("--quantize", "q4", "--threads", arguments.threads, "--cache-mb", arguments.cache_mb)

    rows = [["requests", "resident, MiB", "cache, MiB"]]
    with our_server(arguments.model, *options) as (server, process):
        done = 0
        for report in range(_REPORTS + 1):
            due = arguments.requests * report // _REPORTS
            with ThreadPoolExecutor(_CLIENTS) as clients:
                list(clients.map(partial(ask, server), range(done, due)))
            done = due
            sizes = resident_bytes(process), server.call("/health")["cache_bytes"]
            rows.append([str(done), *(f"{size / 2**20:.1f}" for size in sizes)])
    print(format_table(rows))


if __name__ == "__main__":
    main()
